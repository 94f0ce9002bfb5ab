// Weights exist for one block of queries at a time, in cache, and the backward pass computes them again.
#pragma once

#include "simd.h"

namespace {

constexpr int64_t BLOCK = 16 * TILE_ROWS;  // queries

class Scratch {
public:
    Matrix shaped(int64_t rows, int64_t columns) {
        const int64_t stride = padded(columns) + LANES;  // a power of two would map all rows to one cache set
        values_.resize(std::max<size_t>(values_.size(), rows * stride));
        return {values_.data(), stride};
    }
    Matrix zeros(int64_t rows, int64_t columns) {
        const Matrix matrix = shaped(rows, columns);
        std::fill_n(matrix.data, rows * matrix.row_stride, 0.0f);
        return matrix;
    }

private:
    std::vector<float> values_;
};

inline Strided rows_from(Matrix matrix, int64_t first = 0) { return {matrix.row(first), matrix.row_stride, 1}; }
inline Strided transposed(Matrix matrix) { return {matrix.data, 1, matrix.row_stride}; }

// Each weight's factor after dropout.
class Keep {
public:
    Keep(const Head& head, int64_t keys) : head_(head), site_keys_(padded(keys)) {
        if (head.site_keys) std::copy_n(head.site_keys, keys, site_keys_.begin());
    }
    Floats factors(int64_t query, int64_t key) const {
        if (!head_.token_keys) return splat(1);
        const Words draws = load<Words>(&site_keys_[key]) * static_cast<uint32_t>(head_.token_keys[query]);
        return reinterpret_cast<Ints>(draws) >= head_.threshold ? splat(head_.keep_scale) : Floats{};
    }

private:
    const Head& head_;
    std::vector<int32_t> site_keys_;
};

// Turns a query's scores into dropped weights, up to `width`. Returns what they must be multiplied by.
inline float softmax(float* scores, int64_t width, const Head& head, int64_t query, const Keep& keep) {
    const int64_t limit = head.limits[query];
    Floats peaks = splat(-INFINITY), sums{};
    for (int64_t key = 0; key < limit; key += LANES) {
        const Floats score = lanes_below(key, limit) ? load(scores + key) : peaks;
        peaks = score > peaks ? score : peaks;
    }
    float peak = peaks[0], sum = 0;
    for (int i = 1; i < LANES; ++i) peak = std::max(peak, peaks[i]);
    for (int64_t key = 0; key < width; key += LANES) {
        const Floats weight = lanes_below(key, limit) ? exponential(load(scores + key) - peak) : Floats{};
        sums += weight;
        store(scores + key, weight * keep.factors(query, key));
    }
    for (int i = 0; i < LANES; ++i) sum += sums[i];
    head.normalisers[query] = limit ? peak + std::log(sum) : 0;
    return limit ? 1 / sum : 0;
}

void forward(const Head& head) {
    thread_local Panels keys_across, values;
    thread_local Scratch for_weights, for_mixed;
    const int64_t reach = head.queries ? head.limits[head.queries - 1] : 0;
    const Keep keep(head, reach);
    keys_across.pack(transposed(head.key), head.size, reach, 1 / std::sqrt(float(head.size)));
    values.pack(rows_from(head.value), reach, head.size);
    const Matrix weights = for_weights.shaped(BLOCK, reach), mixed = for_mixed.shaped(BLOCK, head.size);

    for (int64_t first = 0; first < head.queries; first += BLOCK) {
        const int64_t rows = std::min(BLOCK, head.queries - first), width = head.limits[first + rows - 1];
        float factors[BLOCK];
        multiply(rows_from(head.query, first), keys_across, rows, head.size, width, weights);
        for (int64_t row = 0; row < rows; ++row) factors[row] = softmax(weights.row(row), width, head, first + row, keep);
        multiply(rows_from(weights), values, rows, width, head.size, mixed);
        for (int64_t row = 0; row < rows; ++row)
            for (int64_t i = 0; i < head.size; ++i) head.out.row(first + row)[i] = mixed.row(row)[i] * factors[row];
    }
}

// Turns a query's scores into its dropped weights, and their gradients into those of the scores.
inline void softmax_backward(float* scores, float* gradients, int64_t width, const Head& head, int64_t query,
                             const Keep& keep) {
    float mean = 0;  // of the gradients, by weight
#pragma omp simd reduction(+ : mean)
    for (int64_t i = 0; i < head.size; ++i) mean += head.out.row(query)[i] * head.out_gradient.row(query)[i];
    const float normaliser = head.normalisers[query];
    const int64_t limit = head.limits[query];
    for (int64_t key = 0; key < width; key += LANES) {
        const Floats weight = lanes_below(key, limit) ? exponential(load(scores + key) - normaliser) : Floats{};
        const Floats factors = keep.factors(query, key);
        store(scores + key, weight * factors);
        store(gradients + key, weight * (load(gradients + key) * factors - mean));
    }
}

inline void copy_rows(Matrix from, Matrix to, int64_t rows, int64_t columns) {
    for (int64_t row = 0; row < rows; ++row) std::copy_n(from.row(row), columns, to.row(row));
}

void backward(const Head& head) {
    thread_local Panels keys_across, values_across, keys, block;
    thread_local Scratch for_weights, for_gradients, for_queries, for_keys, for_values;
    const int64_t reach = head.queries ? head.limits[head.queries - 1] : 0, size = head.size;
    const float scale = 1 / std::sqrt(float(size));
    const Keep keep(head, reach);
    keys_across.pack(transposed(head.key), size, reach, scale);
    values_across.pack(transposed(head.value), size, reach);
    keys.pack(rows_from(head.key), reach, size, scale);
    const Matrix weights = for_weights.shaped(BLOCK, reach), gradients = for_gradients.shaped(BLOCK, reach);
    const Matrix of_queries = for_queries.shaped(BLOCK, size);
    const Matrix of_keys = for_keys.zeros(head.keys, size), of_values = for_values.zeros(head.keys, size);

    for (int64_t first = 0; first < head.queries; first += BLOCK) {
        const int64_t rows = std::min(BLOCK, head.queries - first), width = head.limits[first + rows - 1];
        multiply(rows_from(head.query, first), keys_across, rows, size, width, weights);
        multiply(rows_from(head.out_gradient, first), values_across, rows, size, width, gradients);
        for (int64_t row = 0; row < rows; ++row)
            softmax_backward(weights.row(row), gradients.row(row), width, head, first + row, keep);

        multiply(rows_from(gradients), keys, rows, width, size, of_queries);
        copy_rows(of_queries, {head.query_gradient.row(first), head.query_gradient.row_stride}, rows, size);
        block.pack(rows_from(head.out_gradient, first), rows, size);
        multiply(transposed(weights), block, width, rows, size, of_values, true);
        block.pack(rows_from(head.query, first), rows, size, scale);
        multiply(transposed(gradients), block, width, rows, size, of_keys, true);
    }
    copy_rows(of_keys, head.key_gradient, head.keys, size);
    copy_rows(of_values, head.value_gradient, head.keys, size);
}

}  // namespace
