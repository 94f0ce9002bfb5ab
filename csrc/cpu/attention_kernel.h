// Attention probabilities exist for one block of queries at a time, in cache. The backward pass recomputes them.
#pragma once

#include "panels.h"

namespace {

constexpr int64_t QUERY_BLOCK = 64;

inline float softmax_scale(const AttentionHead& head) { return 1 / std::sqrt(float(head.size)); }

// Each probability's dropout factor: 0, or the dropout scale.
class DropoutMask {
public:
    DropoutMask(const AttentionHead& head, int64_t keys) : head_(head), site_seeds_(round_up(keys)) {
        if (head.site_seeds) std::copy_n(head.site_seeds, keys, site_seeds_.begin());
    }
    // By value, so that the compiler knows that writing probabilities changes none of it.
    auto of_query(int64_t query) const {
        const uint32_t token_seed = head_.token_seeds ? head_.token_seeds[query] : 0;
        const int32_t threshold = head_.token_seeds ? head_.threshold : INT32_MIN;
        return Factors{site_seeds_.data(), token_seed, threshold, head_.token_seeds ? head_.dropout_scale : 1};
    }

private:
    struct Factors {
        const int32_t* site_seeds;
        uint32_t token_seed;
        int32_t threshold;
        float scale;
        Floats at(int64_t key) const {
            const Words draws = load_bits<Words>(site_seeds + key) * token_seed;
            return reinterpret_cast<Ints>(draws) >= threshold ? splat(scale) : Floats{};
        }
    };
    const AttentionHead& head_;
    std::vector<int32_t> site_seeds_;
};

// Keys from `limit` on get a score of minus infinity.
inline void mask_scores(float* scores, int64_t limit, int64_t width) {
    for (int64_t key = limit / LANES * LANES; key < width; key += LANES)
        store(scores + key, lanes_below(key, limit) ? load(scores + key) : splat(-INFINITY));
}

// Turns a query's scores into unnormalised probabilities with dropout, up to `width`. Returns 1 over the row sum.
inline float softmax(float* scores, int64_t width, const AttentionHead& head, int64_t query, const DropoutMask& mask) {
    const int64_t limit = head.limits[query];
    const float scale = softmax_scale(head);
    const auto factors = mask.of_query(query);
    mask_scores(scores, limit, width);
    Floats lane_maxima = splat(-INFINITY), sums{};
    for (int64_t key = 0; key < limit; key += LANES) lane_maxima = lane_max(load(scores + key), lane_maxima);
    const float row_max = limit ? reduce_max(lane_maxima) : 0;
    for (int64_t key = 0; key < width; key += LANES) {
        const Floats prob = fast_exp((load(scores + key) - row_max) * scale);
        sums += prob;
        store(scores + key, prob * factors.at(key));
    }
    const float sum = reduce_sum(sums);
    head.lse[query] = limit ? row_max * scale + std::log(sum) : 0;
    return limit ? 1 / sum : 0;
}

void attend(const AttentionHead& head) {
    thread_local Scratch key_buffer, value_buffer, left_buffer, probs_buffer, acc_buffer;
    const int64_t max_limit = head.queries ? head.limits[head.queries - 1] : 0, size = head.size;
    const DropoutMask mask(head, max_limit);
    const Panels keys = pack(key_buffer, typed(head.key), max_limit, size);
    const Panels values = pack(value_buffer, typed(head.value).transposed(), size, max_limit);
    const Matrix<float> probs = scratch_matrix(probs_buffer, QUERY_BLOCK, max_limit);
    const Matrix<float> acc = scratch_matrix(acc_buffer, QUERY_BLOCK, size);

    for (int64_t first = 0; first < head.queries; first += QUERY_BLOCK) {
        const int64_t rows = std::min(QUERY_BLOCK, head.queries - first), width = head.limits[first + rows - 1];
        float factors[QUERY_BLOCK];
        gemm_packed(pack(left_buffer, typed(head.query).from(first), rows, size), keys, rows, size, width, probs);
        for (int64_t row = 0; row < rows; ++row) factors[row] = softmax(probs.at(row), width, head, first + row, mask);
        gemm_packed(pack(left_buffer, probs, rows, width), values, rows, width, size, acc);
        for (int64_t row = 0; row < rows; ++row)
            for (int64_t i = 0; i < size; i += LANES)
                store(typed(head.out).at(first + row, i), load(acc.at(row, i)) * factors[row], size - i);
    }
}

// Turns a query's scores into its probabilities with dropout, and their gradients into those of the scores.
inline void softmax_backward(float* scores, float* gradients, int64_t width, const AttentionHead& head, int64_t query,
                             const DropoutMask& mask) {
    const Scalar *out = typed(head.out).at(query), *grad_out = typed(head.grad_out).at(query);
    Floats products{};
    for (int64_t i = 0; i < head.size; i += LANES)
        products += load(out + i, head.size - i) * load(grad_out + i, head.size - i);
    const float delta = reduce_sum(products);  // sum(dO * O)
    const float lse = head.lse[query], scale = softmax_scale(head);
    const auto dropout = mask.of_query(query);
    mask_scores(scores, head.limits[query], width);
    for (int64_t key = 0; key < width; key += LANES) {
        const Floats prob = fast_exp(load(scores + key) * scale - lse), factors = dropout.at(key);
        store(scores + key, prob * factors);
        store(gradients + key, prob * scale * (load(gradients + key) * factors - delta));
    }
}

inline Matrix<float> scratch_zeros(Scratch& scratch, int64_t rows, int64_t columns) {
    const Matrix<float> matrix = scratch_matrix(scratch, rows, columns);
    std::fill_n(matrix.data, rows * matrix.row_stride, 0.0f);
    return matrix;
}

inline void copy_rows(Matrix<float> from, Matrix<Scalar> to, int64_t rows, int64_t columns) {
    for (int64_t row = 0; row < rows; ++row)
        for (int64_t i = 0; i < columns; i += LANES) store(to.at(row, i), load(from.at(row, i)), columns - i);
}

void attend_backward(const AttentionHead& head) {
    thread_local Scratch key_buffer, value_buffer, key_t_buffer, left_buffer, right_buffer;
    thread_local Scratch probs_buffer, grad_buffer, grad_key_buffer, grad_value_buffer;
    const int64_t max_limit = head.queries ? head.limits[head.queries - 1] : 0, size = head.size;
    const DropoutMask mask(head, max_limit);
    const Panels keys = pack(key_buffer, typed(head.key), max_limit, size);
    const Panels values = pack(value_buffer, typed(head.value), max_limit, size);
    const Panels keys_t = pack(key_t_buffer, typed(head.key).transposed(), size, max_limit);
    const Matrix<float> probs = scratch_matrix(probs_buffer, QUERY_BLOCK, max_limit);
    const Matrix<float> gradients = scratch_matrix(grad_buffer, QUERY_BLOCK, max_limit);
    const Matrix<float> grad_keys = scratch_zeros(grad_key_buffer, head.keys, size);
    const Matrix<float> grad_values = scratch_zeros(grad_value_buffer, head.keys, size);

    for (int64_t first = 0; first < head.queries; first += QUERY_BLOCK) {
        const int64_t rows = std::min(QUERY_BLOCK, head.queries - first), width = head.limits[first + rows - 1];
        const Matrix<Scalar> query = typed(head.query).from(first), grad_out = typed(head.grad_out).from(first);
        gemm_packed(pack(left_buffer, query, rows, size), keys, rows, size, width, probs);
        gemm_packed(pack(left_buffer, grad_out, rows, size), values, rows, size, width, gradients);
        for (int64_t row = 0; row < rows; ++row)
            softmax_backward(probs.at(row), gradients.at(row), width, head, first + row, mask);

        const auto add_over_queries = [&](Matrix<float> by_key, Matrix<Scalar> by_feature, Matrix<float> sums) {
            gemm_packed(pack(left_buffer, by_key.transposed(), width, rows),
                        pack(right_buffer, by_feature.transposed(), size, rows), width, rows, size, sums, sums);
        };
        gemm_packed(pack(left_buffer, gradients, rows, width), keys_t, rows, width, size,
                    typed(head.grad_query).from(first));
        add_over_queries(probs, grad_out, grad_values);
        add_over_queries(gradients, query, grad_keys);
    }
    copy_rows(grad_keys, typed(head.grad_key), head.keys, size);
    copy_rows(grad_values, typed(head.grad_value), head.keys, size);
}

}  // namespace
