// Attention probabilities exist for one block of queries at a time, in cache. The backward pass recomputes them.
#pragma once

#include "attention_blocks.h"
#include "panels.h"
#include "relative_kernel.h"

namespace {

// Copies a block's rows of a tensor, in the order of visiting, and starts to fetch those of the next block.
inline Matrix<Scalar> gather(Scratch& scratch, AnyMatrix tensor, const AttentionHead& head, const Block& block) {
    const Matrix<Scalar> rows{reinterpret_cast<Scalar*>(scratch.floats(QUERY_BLOCK * head.size)), head.size};
    for (int64_t row = 0; row < block.rows; ++row) {
        std::copy_n(typed(tensor).at(head.ranges.row(block.first + row)), head.size, rows.at(row));
        if (const int64_t ahead = block.first + row + QUERY_BLOCK; ahead < head.queries)
            for (int64_t i = 0; i < head.size; i += 64 / sizeof(Scalar))
                __builtin_prefetch(typed(tensor).at(head.ranges.row(ahead), i), 0, 2);
    }
    return rows;
}

inline void store_row(Scalar* to, const float* from, int64_t size, float factor = 1) {
    for (int64_t i = 0; i < size; i += LANES) store(to + i, load(from + i) * factor, size - i);
}

// Each probability's dropout factor: 0, or the dropout scale.
class DropoutMask {
public:
    DropoutMask(const AttentionHead& head, const Block& segment)
        : head_(head), first_key_(segment.first_key), site_seeds_(round_up(segment.width)) {
        if (head.site_seeds) std::copy_n(head.site_seeds + first_key_, segment.width, site_seeds_.begin());
    }
    // By value, so that the compiler knows that writing probabilities changes none of it.
    auto of_query(int64_t query, int64_t first_key) const {
        const uint32_t token_seed = head_.token_seeds ? head_.token_seeds[head_.ranges.row(query)] : 0;
        const int32_t threshold = head_.token_seeds ? head_.threshold : INT32_MIN;
        const float scale = head_.token_seeds ? head_.dropout_scale : 1;
        return Factors{site_seeds_.data() + (first_key - first_key_), token_seed, threshold, scale};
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
    const int64_t first_key_;
    std::vector<int32_t> site_seeds_;
};

// The block's keys that a query doesn't see get a score of minus infinity.
inline void mask_scores(float* scores, const AttentionHead& head, const Block& block, int64_t query) {
    const int64_t start = head.ranges.start(query) - block.first_key, end = head.ranges.ends[query] - block.first_key;
    for (int64_t key = 0; key < std::min(start, block.width); key += LANES)
        store(scores + key, lanes_below(key, start) ? splat(-INFINITY) : load(scores + key));
    for (int64_t key = std::max<int64_t>(end, 0) / LANES * LANES; key < block.width; key += LANES)
        store(scores + key, lanes_below(key, end) ? load(scores + key) : splat(-INFINITY));
}

// Turns a query's scores into unnormalised probabilities with dropout. Returns 1 over the row sum.
inline float softmax(float* scores, const AttentionHead& head, const Block& block, int64_t query,
                     const DropoutMask& mask) {
    const bool sees_keys = head.ranges.start(query) < head.ranges.ends[query];
    const int64_t width = block.width;
    const float scale = head.softmax_scale;
    const auto factors = mask.of_query(query, block.first_key);
    mask_scores(scores, head, block, query);
    Floats lane_maxima = splat(-INFINITY), sums{};
    for (int64_t key = 0; key < width; key += LANES) lane_maxima = lane_max(load(scores + key), lane_maxima);
    const float row_max = sees_keys ? reduce_max(lane_maxima) : 0;
    for (int64_t key = 0; key < width; key += LANES) {
        const Floats prob = fast_exp((load(scores + key) - row_max) * scale);
        sums += prob;
        store(scores + key, prob * factors.at(key));
    }
    const float sum = reduce_sum(sums);
    head.lse[query] = sees_keys ? row_max * scale + std::log(sum) : 0;
    return sees_keys ? 1 / sum : 0;
}

void attend_segment(const AttentionHead& head, const Block& segment) {
    thread_local Scratch key_buffer, value_buffer, query_buffer, left_buffer, probs_buffer, acc_buffer;
    const DropoutMask mask(head, segment);
    const int64_t size = head.size;
    const Panels keys = pack(key_buffer, typed(head.key).from(segment.first_key), segment.width, size);
    const Panels values =
        pack(value_buffer, typed(head.value).from(segment.first_key).transposed(), size, segment.width);
    const Matrix<float> acc = scratch_matrix(acc_buffer, QUERY_BLOCK, size);
    std::optional<RelativeScores> relative;
    if (head.relative.buckets) relative.emplace(head, segment, keys);

    for (int64_t first = segment.first; first < segment.first + segment.rows; first += QUERY_BLOCK) {
        const Block block(head, first, QUERY_BLOCK);
        const int64_t rows = block.rows, width = block.width, offset = block.first_key - segment.first_key;
        const Matrix<float> probs = scratch_matrix(probs_buffer, QUERY_BLOCK, width);
        const Panels queries = pack(left_buffer, gather(query_buffer, head.query, head, block), rows, size);
        float factors[QUERY_BLOCK];
        gemm_packed(queries, keys.from(offset), rows, size, width, probs);
        if (relative) {
            relative->start_block(block, queries);
            relative->add_to(probs, block);
        }
        for (int64_t row = 0; row < rows; ++row) factors[row] = softmax(probs.at(row), head, block, first + row, mask);
        gemm_packed(pack(left_buffer, probs, rows, width), values.from_depth(offset), rows, width, size, acc);
        for (int64_t row = 0; row < rows; ++row)
            store_row(typed(head.out).at(head.ranges.row(first + row)), acc.at(row), size, factors[row]);
    }
}

void attend(const std::vector<AttentionHead>& heads) {
    for (const Block& segment : segments_of(heads[0]))
        for (const AttentionHead& head : heads) attend_segment(head, segment);
}

// Turns a query's scores into its probabilities with dropout, and their gradients into those of the scores.
inline void softmax_backward(float* scores, float* gradients, float delta, const AttentionHead& head,
                             const Block& block, int64_t query, const DropoutMask& mask) {
    const int64_t width = block.width;
    const float lse = head.lse[query], scale = head.softmax_scale;
    const auto dropout = mask.of_query(query, block.first_key);
    mask_scores(scores, head, block, query);
    for (int64_t key = 0; key < width; key += LANES) {
        const Floats prob = fast_exp(load(scores + key) * scale - lse), factors = dropout.at(key);
        store(scores + key, prob * factors);
        store(gradients + key, prob * scale * (load(gradients + key) * factors - delta));
    }
}

inline float dot(const Scalar* a, const Scalar* b, int64_t size) {
    Floats products{};
    for (int64_t i = 0; i < size; i += LANES) products += load(a + i, size - i) * load(b + i, size - i);
    return reduce_sum(products);
}

// A matrix that is packed both ways: for sums over its columns, and for sums over its rows.
struct PackedRows {
    Panels plain, transposed;

    PackedRows(Scratch (&scratch)[2], Matrix<Scalar> matrix, int64_t rows, int64_t size)
        : plain(pack(scratch[0], matrix, rows, size)), transposed(pack(scratch[1], matrix.transposed(), size, rows)) {}
};

void attend_segment_backward(const AttentionHead& head, const Block& segment, Matrix<float> grad_keys,
                             Matrix<float> grad_values) {
    thread_local Scratch key_buffers[2], query_buffers[2], grad_out_buffers[2], value_buffer, rows_buffer, out_buffer;
    thread_local Scratch probs_buffer, grad_buffer, grad_scores_buffer, left_buffer, acc_buffer;
    const DropoutMask mask(head, segment);
    const int64_t size = head.size;
    const PackedRows keys(key_buffers, typed(head.key).from(segment.first_key), segment.width, size);
    const Panels values = pack(value_buffer, typed(head.value).from(segment.first_key), segment.width, size);
    const Matrix<float> probs = scratch_matrix(probs_buffer, QUERY_BLOCK, KEY_TILE);
    const Matrix<float> gradients = scratch_matrix(grad_buffer, QUERY_BLOCK, KEY_TILE);
    const Matrix<float> acc = scratch_matrix(acc_buffer, QUERY_BLOCK, size);
    std::optional<RelativeGradients> relative;
    if (head.relative.buckets) relative.emplace(head, segment, keys.plain);

    for (int64_t first = segment.first; first < segment.first + segment.rows; first += QUERY_BLOCK) {
        const Block block(head, first, QUERY_BLOCK);
        const int64_t rows = block.rows;
        const PackedRows queries(query_buffers, gather(rows_buffer, head.query, head, block), rows, size);
        const Matrix<Scalar> out = gather(out_buffer, head.out, head, block);
        const Matrix<Scalar> grad_out = gather(rows_buffer, head.grad_out, head, block);
        const PackedRows grad_outs(grad_out_buffers, grad_out, rows, size);
        float deltas[QUERY_BLOCK];  // sum(dO * O)
        for (int64_t row = 0; row < rows; ++row) deltas[row] = dot(out.at(row), grad_out.at(row), size);
        if (relative) relative->start_block(block, queries.plain);

        const Panels grad_scores = scratch_panels(grad_scores_buffer, rows, block.width);
        for (int64_t offset = 0; offset < block.width; offset += KEY_TILE) {
            const Block tile = block.tile(offset);
            const int64_t key = tile.first_key - segment.first_key, width = tile.width;
            gemm_packed(queries.plain, keys.plain.from(key), rows, size, width, probs);
            if (relative) relative->add_to(probs, tile);
            gemm_packed(grad_outs.plain, values.from(key), rows, size, width, gradients);
            for (int64_t row = 0; row < rows; ++row)
                softmax_backward(probs.at(row), gradients.at(row), deltas[row], head, tile, first + row, mask);
            if (relative) relative->collect(gradients, tile);

            const auto add_over_queries = [&](Matrix<float> by_key, Panels by_feature, Matrix<float> sums) {
                const Panels left = pack(left_buffer, by_key.transposed(), width, rows);
                gemm_packed(left, by_feature, width, rows, size, sums, sums);
            };
            add_over_queries(probs, grad_outs.transposed, grad_values.from(key));
            add_over_queries(gradients, queries.transposed, grad_keys.from(key));
            pack_into(grad_scores.from_depth(offset), gradients, rows, width);
        }
        const Panels block_keys = keys.transposed.from_depth(block.first_key - segment.first_key);
        gemm_packed(grad_scores, block_keys, rows, block.width, size, acc);
        if (relative) relative->finish_block(block, queries.transposed, acc);
        for (int64_t row = 0; row < rows; ++row)
            store_row(typed(head.grad_query).at(head.ranges.row(first + row)), acc.at(row), size);
    }
    if (relative) relative->finish_segment(keys.transposed, grad_keys);
}

// The gradient of one head's keys or values. It is summed in fp32, and written once no later query sees the key.
class KeyGradient {
public:
    KeyGradient(AnyMatrix gradient, int64_t size) : gradient_(typed(gradient)), size_(size) {}

    // The sums so far, for a segment's keys.
    Matrix<float> resume(Scratch& scratch, const Block& segment) {
        write_zeros_before(segment.first_key);
        const Matrix<float> sums = scratch_matrix(scratch, segment.width, size_);
        std::fill(std::copy(unfinished_.begin(), unfinished_.end(), sums.data), sums.at(segment.width), 0.0f);
        return sums;
    }

    // Keeps the sums of the keys from `next_key` on, for the next segment.
    void write_before(int64_t next_key, Matrix<float> sums, const Block& segment) {
        const int64_t finished = std::min(next_key - segment.first_key, segment.width);
        for (int64_t row = 0; row < finished; ++row) store_row(gradient_.at(written_++), sums.at(row), size_);
        unfinished_.assign(sums.at(finished), sums.at(segment.width));
    }

    void write_zeros_before(int64_t key) {
        for (; written_ < key; ++written_) std::fill_n(gradient_.at(written_), size_, Scalar{});
    }

private:
    Matrix<Scalar> gradient_;
    int64_t size_, written_ = 0;
    std::vector<float> unfinished_;
};

void attend_backward(const std::vector<AttentionHead>& heads) {
    thread_local Scratch grad_key_buffer, grad_value_buffer;
    const std::vector<Block> segments = segments_of(heads[0]);
    const int64_t keys = heads[0].keys;
    std::vector<KeyGradient> grad_keys, grad_values;
    for (const AttentionHead& head : heads) {
        grad_keys.emplace_back(head.grad_key, head.size);
        grad_values.emplace_back(head.grad_value, head.size);
    }
    for (size_t index = 0; index < segments.size(); ++index) {
        const Block& segment = segments[index];
        const int64_t next_key = index + 1 < segments.size() ? segments[index + 1].first_key : keys;
        for (size_t h = 0; h < heads.size(); ++h) {
            const Matrix<float> key_sums = grad_keys[h].resume(grad_key_buffer, segment);
            const Matrix<float> value_sums = grad_values[h].resume(grad_value_buffer, segment);
            attend_segment_backward(heads[h], segment, key_sums, value_sums);
            grad_keys[h].write_before(next_key, key_sums, segment);
            grad_values[h].write_before(next_key, value_sums, segment);
        }
    }
    for (KeyGradient& gradient : grad_keys) gradient.write_zeros_before(keys);
    for (KeyGradient& gradient : grad_values) gradient.write_zeros_before(keys);
}

}  // namespace
