// Weights exist for one block of queries at a time, in cache, and the backward pass computes them again.
#pragma once

#include "panels.h"

namespace {

constexpr int64_t BLOCK = 64;  // queries

inline float score_scale(const Head& head) { return 1 / std::sqrt(float(head.size)); }

// Each weight's factor after dropout.
class Keep {
public:
    Keep(const Head& head, int64_t keys) : head_(head), site_keys_(padded(keys)) {
        if (head.site_keys) std::copy_n(head.site_keys, keys, site_keys_.begin());
    }
    // By value, so that the compiler knows that writing weights changes none of it.
    auto of_query(int64_t query) const {
        const uint32_t token_key = head_.token_keys ? head_.token_keys[query] : 0;
        const int32_t threshold = head_.token_keys ? head_.threshold : INT32_MIN;
        return Factors{site_keys_.data(), token_key, threshold, head_.token_keys ? head_.keep_scale : 1};
    }

private:
    struct Factors {
        const int32_t* site_keys;
        uint32_t token_key;
        int32_t threshold;
        float scale;
        Floats at(int64_t key) const {
            const Words draws = bits_at<Words>(site_keys + key) * token_key;
            return reinterpret_cast<Ints>(draws) >= threshold ? splat(scale) : Floats{};
        }
    };
    const Head& head_;
    std::vector<int32_t> site_keys_;
};

// Keys from `limit` on get a score whose weight is 0.
inline void hide(float* scores, int64_t limit, int64_t width) {
    for (int64_t key = limit / LANES * LANES; key < width; key += LANES)
        store(scores + key, lanes_below(key, limit) ? load(scores + key) : splat(-INFINITY));
}

// Turns a query's scores into dropped weights, up to `width`. Returns what they must be multiplied by.
inline float softmax(float* scores, int64_t width, const Head& head, int64_t query, const Keep& keep) {
    const int64_t limit = head.limits[query];
    const float scale = score_scale(head);
    const auto factors = keep.of_query(query);
    hide(scores, limit, width);
    Floats peaks = splat(-INFINITY), sums{};
    for (int64_t key = 0; key < limit; key += LANES) peaks = larger(load(scores + key), peaks);
    const float peak = limit ? largest_of(peaks) : 0;
    for (int64_t key = 0; key < width; key += LANES) {
        const Floats weight = exponential((load(scores + key) - peak) * scale);
        sums += weight;
        store(scores + key, weight * factors.at(key));
    }
    const float sum = sum_of(sums);
    head.normalisers[query] = limit ? peak * scale + std::log(sum) : 0;
    return limit ? 1 / sum : 0;
}

void attend(const Head& head) {
    thread_local Scratch for_keys, for_values, for_left, for_weights, for_mixed;
    const int64_t reach = head.queries ? head.limits[head.queries - 1] : 0, size = head.size;
    const Keep keep(head, reach);
    const Panels keys = pack(for_keys, numbers(head.key), reach, size);
    const Panels values = pack(for_values, numbers(head.value).transposed(), size, reach);
    const Matrix<float> weights = matrix_in(for_weights, BLOCK, reach), mixed = matrix_in(for_mixed, BLOCK, size);

    for (int64_t first = 0; first < head.queries; first += BLOCK) {
        const int64_t rows = std::min(BLOCK, head.queries - first), width = head.limits[first + rows - 1];
        float factors[BLOCK];
        multiply(pack(for_left, numbers(head.query).from(first), rows, size), keys, rows, size, width, weights);
        for (int64_t row = 0; row < rows; ++row) factors[row] = softmax(weights.at(row), width, head, first + row, keep);
        multiply(pack(for_left, weights, rows, width), values, rows, width, size, mixed);
        for (int64_t row = 0; row < rows; ++row)
            for (int64_t i = 0; i < size; i += LANES)
                store(numbers(head.out).at(first + row, i), load(mixed.at(row, i)) * factors[row], size - i);
    }
}

// Turns a query's scores into its dropped weights, and their gradients into those of the scores.
inline void softmax_backward(float* scores, float* gradients, int64_t width, const Head& head, int64_t query,
                             const Keep& keep) {
    const Number *out = numbers(head.out).at(query), *out_gradient = numbers(head.out_gradient).at(query);
    Floats products{};
    for (int64_t i = 0; i < head.size; i += LANES)
        products += load(out + i, head.size - i) * load(out_gradient + i, head.size - i);
    const float mean = sum_of(products);  // of the gradients, by weight
    const float normaliser = head.normalisers[query], scale = score_scale(head);
    const auto keeps = keep.of_query(query);
    hide(scores, head.limits[query], width);
    for (int64_t key = 0; key < width; key += LANES) {
        const Floats weight = exponential(load(scores + key) * scale - normaliser), factors = keeps.at(key);
        store(scores + key, weight * factors);
        store(gradients + key, weight * scale * (load(gradients + key) * factors - mean));
    }
}

inline Matrix<float> zeros_in(Scratch& scratch, int64_t rows, int64_t columns) {
    const Matrix<float> matrix = matrix_in(scratch, rows, columns);
    std::fill_n(matrix.data, rows * matrix.row_stride, 0.0f);
    return matrix;
}

inline void copy_rows(Matrix<float> from, Matrix<Number> to, int64_t rows, int64_t columns) {
    for (int64_t row = 0; row < rows; ++row)
        for (int64_t i = 0; i < columns; i += LANES) store(to.at(row, i), load(from.at(row, i)), columns - i);
}

void attend_backward(const Head& head) {
    thread_local Scratch for_keys, for_values, for_features, for_left, for_right;
    thread_local Scratch for_weights, for_gradients, for_key_sums, for_value_sums;
    const int64_t reach = head.queries ? head.limits[head.queries - 1] : 0, size = head.size;
    const Keep keep(head, reach);
    const Panels keys = pack(for_keys, numbers(head.key), reach, size);
    const Panels values = pack(for_values, numbers(head.value), reach, size);
    const Panels key_features = pack(for_features, numbers(head.key).transposed(), size, reach);
    const Matrix<float> weights = matrix_in(for_weights, BLOCK, reach), gradients = matrix_in(for_gradients, BLOCK, reach);
    const Matrix<float> of_keys = zeros_in(for_key_sums, head.keys, size), of_values = zeros_in(for_value_sums, head.keys, size);

    for (int64_t first = 0; first < head.queries; first += BLOCK) {
        const int64_t rows = std::min(BLOCK, head.queries - first), width = head.limits[first + rows - 1];
        const Matrix<Number> query = numbers(head.query).from(first), of_out = numbers(head.out_gradient).from(first);
        multiply(pack(for_left, query, rows, size), keys, rows, size, width, weights);
        multiply(pack(for_left, of_out, rows, size), values, rows, size, width, gradients);
        for (int64_t row = 0; row < rows; ++row)
            softmax_backward(weights.at(row), gradients.at(row), width, head, first + row, keep);

        const auto add_over_queries = [&](Matrix<float> by_key, Matrix<Number> by_feature, Matrix<float> sums) {
            multiply(pack(for_left, by_key.transposed(), width, rows), pack(for_right, by_feature.transposed(), size, rows),
                     width, rows, size, sums, sums);
        };
        multiply(pack(for_left, gradients, rows, width), key_features, rows, width, size, numbers(head.query_gradient).from(first));
        add_over_queries(weights, of_out, of_values);
        add_over_queries(gradients, query, of_keys);
    }
    copy_rows(of_keys, numbers(head.key_gradient), head.keys, size);
    copy_rows(of_values, numbers(head.value_gradient), head.keys, size);
}

}  // namespace
