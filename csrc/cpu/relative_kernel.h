// Attention's relative terms. Each query and each key is multiplied by the rows of a table that it can reach, and then
// each score looks up two of those products. Going backward, scores' gradients are summed where the products were.
#pragma once

#include "attention_blocks.h"
#include "panels.h"

namespace {

// The products of this many keys are stored together, with a row for each bucket.
constexpr int64_t KEY_CHUNK = 48;

// The least and the greatest of some positions.
struct Span {
    int32_t low = INT32_MAX, high = INT32_MIN;

    void include(int32_t position) { low = std::min(low, position), high = std::max(high, position); }
};

inline Span span_of(const int32_t* positions, int64_t count) {
    Span span;
    for (int64_t i = 0; i < count; ++i) span.include(positions[i]);
    return span;
}

struct BucketRange {
    int64_t first = 0, count = 0;
};

// Holds the bucket of every pair of these queries and keys. It starts where a packed table can be cut.
inline BucketRange buckets_between(const RelativeTerms& terms, Span queries, Span keys) {
    if (keys.low > keys.high) return {};
    const int64_t low = std::clamp(queries.low - keys.high, terms.min_distance, terms.max_distance);
    const int64_t high = std::clamp(queries.high - keys.low, terms.min_distance, terms.max_distance);
    const Span buckets = span_of(terms.buckets + low, high - low + 1);
    const int64_t first = buckets.low / (LANES * PER_LANE) * (LANES * PER_LANE);
    return {first, buckets.high + 1 - first};
}

// The products with the tables, or their gradients. Only the buckets that can be reached are filled in.
struct Products {
    Matrix<float> by_query;  // [a block's queries, buckets]
    float* by_key;  // [a segment's chunks, buckets, KEY_CHUNK]; null without a table of queries
};

// The relative terms of a segment's scores, before the softmax scale.
class RelativeScores {
public:
    [[gnu::noinline]] RelativeScores(const AttentionHead& head, const Block& segment, Panels keys)
        : head_(head), terms_(head.relative), segment_(segment) {
        thread_local Scratch bias_buffer, key_table_buffer, query_table_buffer, by_query_buffer, by_key_buffer;
        Span queries;
        for (int64_t row = 0; row < segment.rows; ++row) queries.include(query_position(segment.first + row));
        segment_buckets_ = buckets_between(terms_, queries, key_span(segment.first_key, segment.width));

        // The bias is one more term of each query's products. Without a table of keys, all queries share one row.
        bias_ = {bias_buffer.floats(terms_.num_buckets), 0};
        for (int64_t bucket = 0; bucket < terms_.num_buckets; ++bucket)
            bias_.data[bucket] = terms_.bias ? terms_.bias[bucket] / head.softmax_scale : 0;
        products_ = {bias_, nullptr};
        if (terms_.keys.data) {
            key_table_ = pack_table(key_table_buffer, terms_.keys);
            products_.by_query = scratch_matrix(by_query_buffer, QUERY_BLOCK, terms_.num_buckets);
        }
        if (!terms_.queries.data) return;

        const Panels query_table = pack_table(query_table_buffer, terms_.queries);
        products_.by_key = by_key_buffer.floats(round_up(segment.width, KEY_CHUNK) * terms_.num_buckets);
        for (int64_t key = 0; key < segment.width; key += KEY_CHUNK) {
            const int64_t width = std::min(KEY_CHUNK, segment.width - key);
            const BucketRange buckets = buckets_between(terms_, queries, key_span(segment.first_key + key, width));
            chunks_.push_back({key, width, buckets});
            gemm_packed(query_table.from(buckets.first), keys.from(key), buckets.count, head.size, width,
                        chunk_from(products_, key).from(buckets.first));
        }
    }

    [[gnu::noinline]] void start_block(const Block& block, Panels queries) {
        for (int64_t row = 0; row < block.rows; ++row) positions_[row] = query_position(block.first + row);
        const Span keys = key_span(block.first_key, block.width);
        block_buckets_ = buckets_between(terms_, span_of(positions_, block.rows), keys);
        if (!terms_.keys.data) return;
        const auto [first, count] = block_buckets_;
        gemm_packed(queries, key_table_.from(first), block.rows, head_.size, count, products_.by_query.from(0, first),
                    terms_.bias ? bias_.from(0, first) : Matrix<float>{});
    }

    // `tile` has the block's queries, and some or all of its keys.
    void add_to(Matrix<float> scores, const Block& tile) const { transfer<false>(scores, tile, products_); }

protected:
    struct Chunk {
        int64_t key, width;  // counted from the segment's first key
        BucketRange buckets;
    };

    // A row for each bucket, and a column for each key from this one to the end of its chunk.
    Matrix<float> chunk_from(const Products& products, int64_t key) const {
        const int64_t column = key % KEY_CHUNK;
        return {products.by_key + (key - column) * terms_.num_buckets + column, KEY_CHUNK};
    }

    // Adds to each pair of a query and a key its two products, or BACKWARD, adds each pair to its two products.
    template <bool BACKWARD>
    void transfer(Matrix<float> pairs, const Block& tile, const Products& products) const {
        for (int64_t key = 0; key < tile.width; key += LANES)
            products.by_key ? transfer_vector<BACKWARD, true>(pairs.from(0, key), tile, key, products)
                            : transfer_vector<BACKWARD, false>(pairs.from(0, key), tile, key, products);
    }

    const AttentionHead& head_;
    const RelativeTerms& terms_;
    const Block& segment_;
    BucketRange segment_buckets_, block_buckets_;
    std::vector<Chunk> chunks_;

private:
    int32_t query_position(int64_t query) const { return terms_.query_positions[head_.ranges.row(query)]; }
    Span key_span(int64_t first, int64_t count) const { return span_of(terms_.key_positions + first, count); }

    Panels pack_table(Scratch& scratch, AnyMatrix table) const {
        const auto [first, count] = segment_buckets_;
        const Panels panels = scratch_panels(scratch, terms_.num_buckets, head_.size);
        pack_into(panels.from(first), typed(table).from(first), count, head_.size);
        return panels;
    }

    // One vector of keys, for all the queries. In this order, both kinds of products are read almost in sequence.
    // The lookups are scalar, since gather instructions are no faster on AMD's CPUs, and slower on many of Intel's.
    template <bool BACKWARD, bool BY_KEY>
    [[gnu::noinline]] void transfer_vector(Matrix<float> pairs, const Block& tile, int64_t key,
                                           const Products& products) const {
        const int64_t first_key = tile.first_key + key, count = std::min<int64_t>(LANES, tile.width - key);
        const Span keys = key_span(first_key, count);
        Ints key_positions{};  // lanes past the last key repeat its position
        for (int64_t i = 0; i < LANES; ++i) key_positions[i] = terms_.key_positions[first_key + std::min(i, count - 1)];
        const int32_t* const buckets = terms_.buckets;
        const int32_t low = terms_.min_distance, high = terms_.max_distance;
        const Matrix<float> by_queries = products.by_query;
        float* const by_key = BY_KEY ? chunk_from(products, first_key - segment_.first_key).data : nullptr;

        for (int64_t row = 0, rows = tile.rows; row < rows; ++row) {
            float *const pair = pairs.at(row), *const by_query = by_queries.at(row);
            const int32_t position = positions_[row];
            if (BACKWARD && count < LANES) store(pair, lanes_below(0, count) ? load(pair) : Floats{});
            if (const bool all_before = position - keys.high >= high; all_before || position - keys.low <= low) {
                const int64_t bucket = buckets[all_before ? high : low];  // these keys are so far that they share it
                float* const by_keys = BY_KEY ? by_key + bucket * KEY_CHUNK : nullptr;
                if constexpr (BACKWARD) {
                    by_query[bucket] += reduce_sum(load(pair));
                    if constexpr (BY_KEY) store(by_keys, load(by_keys) + load(pair));
                } else {
                    store(pair, load(pair) + (BY_KEY ? by_query[bucket] + load(by_keys) : splat(by_query[bucket])));
                }
                continue;
            }
            Ints distances = position - key_positions;
            distances = distances < low ? low : distances;
            distances = distances > high ? high : distances;
            asm("" : "+m"(distances));  // loading a lane is cheaper than extracting it
#pragma GCC unroll 16
            for (int i = 0; i < LANES; ++i) {
                const int64_t bucket = buckets[distances[i]];
                if constexpr (BACKWARD) {
                    const float gradient = pair[i];
                    by_query[bucket] += gradient;
                    if constexpr (BY_KEY) by_key[bucket * KEY_CHUNK + i] += gradient;
                } else {
                    pair[i] += BY_KEY ? by_query[bucket] + by_key[bucket * KEY_CHUNK + i] : by_query[bucket];
                }
            }
        }
    }

    Matrix<float> bias_{};
    Panels key_table_{};
    Products products_{};
    int32_t positions_[QUERY_BLOCK];  // of the block's queries
};

// The same terms, and what their gradients add to those of the queries, the keys and the tables.
class RelativeGradients : public RelativeScores {
public:
    [[gnu::noinline]] RelativeGradients(const AttentionHead& head, const Block& segment, Panels keys)
        : RelativeScores(head, segment, keys) {
        thread_local Scratch table_buffer, by_query_buffer, by_key_buffer;
        sums_ = {scratch_matrix(by_query_buffer, QUERY_BLOCK, terms_.num_buckets), nullptr};
        if (terms_.keys.data) transposed_key_table_ = pack_transposed_table(table_buffer, terms_.keys);
        if (terms_.queries.data)
            sums_.by_key = by_key_buffer.floats(round_up(segment.width, KEY_CHUNK) * terms_.num_buckets);
        for (const auto& [key, width, buckets] : chunks_)
            std::fill_n(chunk_from(sums_, key).at(buckets.first), buckets.count * KEY_CHUNK, 0.0f);
    }

    void start_block(const Block& block, Panels queries) {
        RelativeScores::start_block(block, queries);
        for (int64_t row = 0; row < block.rows; ++row)
            std::fill_n(sums_.by_query.at(row, block_buckets_.first), round_up(block_buckets_.count), 0.0f);
    }

    void collect(Matrix<float> grad_scores, const Block& tile) const { transfer<true>(grad_scores, tile, sums_); }

    [[gnu::noinline]] void finish_block(const Block& block, Panels transposed_queries,
                                        Matrix<float> grad_queries) const {
        const auto [first, count] = block_buckets_;
        const Matrix<float> sums = sums_.by_query.from(0, first);
        if (terms_.keys.data) {
            add_product(grad_queries, sums, block.rows, count, transposed_key_table_.from_depth(first));
            add_product(terms_.grad_keys.from(first), sums.transposed(), count, block.rows, transposed_queries);
        }
        if (!terms_.bias) return;
        for (int64_t bucket = 0; bucket < count; bucket += LANES) {
            Floats total{};
            for (int64_t row = 0; row < block.rows; ++row) total += load(sums.at(row, bucket));
            float* const gradient = terms_.grad_bias + first + bucket;
            store(gradient, load(gradient, count - bucket) + total / head_.softmax_scale, count - bucket);
        }
    }

    [[gnu::noinline]] void finish_segment(Panels transposed_keys, Matrix<float> grad_keys) const {
        thread_local Scratch table_buffer;
        if (!terms_.queries.data) return;
        const Panels transposed_table = pack_transposed_table(table_buffer, terms_.queries);
        for (const auto& [key, width, buckets] : chunks_) {
            const auto [first, count] = buckets;
            const Matrix<float> sums = chunk_from(sums_, key).from(first);
            add_product(grad_keys.from(key), sums.transposed(), width, count, transposed_table.from_depth(first));
            add_product(terms_.grad_queries.from(first), sums, count, width, transposed_keys.from_depth(key));
        }
    }

private:
    Panels pack_transposed_table(Scratch& scratch, AnyMatrix table) const {
        const auto [first, count] = segment_buckets_;
        const Panels panels = scratch_panels(scratch, head_.size, terms_.num_buckets);
        pack_into(panels.from_depth(first), typed(table).from(first).transposed(), head_.size, count);
        return panels;
    }

    // out += left * right, where `right` has a column for each feature of a head.
    void add_product(Matrix<float> out, Matrix<float> left, int64_t rows, int64_t depth, Panels right) const {
        thread_local Scratch buffer;
        gemm_packed(pack(buffer, left, rows, depth), right, rows, depth, head_.size, out, out);
    }

    Panels transposed_key_table_{};
    Products sums_{};
};

}  // namespace
