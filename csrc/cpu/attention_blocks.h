// How attention cuts a head's queries and keys into pieces that fit the cache.
#pragma once

#include "simd.h"

namespace {

constexpr int64_t QUERY_BLOCK = 64;
constexpr int64_t KEY_TILE = 192;  // the backward pass takes a block's keys this many at a time
// With a window, all heads finish this many queries before any goes on, so the data stays in cache at any length.
constexpr int64_t WINDOW_SEGMENT = 8 * QUERY_BLOCK;

// Some consecutive queries, and the range of keys that they see, widened to start on a whole vector.
struct Block {
    int64_t first, rows, first_key, width;

    Block(const AttentionHead& head, int64_t first_query, int64_t max_rows)
        : first(first_query),
          rows(std::min(max_rows, head.queries - first)),
          first_key(head.ranges.start(first) / LANES * LANES),
          width(head.ranges.ends[first + rows - 1] - first_key) {}

    Block tile(int64_t offset) const {
        Block tile = *this;
        tile.first_key += offset, tile.width = std::min(KEY_TILE, width - offset);
        return tile;
    }
};

// The blocks whose keys are packed together. Without a window, that is the whole sequence.
inline std::vector<Block> segments_of(const AttentionHead& head) {
    const int64_t rows = head.ranges.order ? WINDOW_SEGMENT : head.queries;
    std::vector<Block> segments;
    for (int64_t first = 0; first < head.queries; first += rows) segments.emplace_back(head, first, rows);
    return segments;
}

}  // namespace
