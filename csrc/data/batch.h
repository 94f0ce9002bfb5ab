// The batch description under construction. Its fields are explained in megabpdec/objectives/batch.py.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

struct Capacity {
    int64_t tokens, targets;  // the least sizes
    int64_t multiple;
};

struct Batch {
    static constexpr int64_t no_label = -100;

    std::vector<int32_t> input_ids, positions, token_types, dropout_keys, offsets{0};
    std::vector<std::vector<int32_t>> limits;
    std::vector<int32_t> target_rows, target_limits, target_offsets{0};
    std::vector<int64_t> labels;
    std::vector<double> from_decoder;
    std::vector<uint8_t> masked;

    size_t real_tokens = 0, real_targets = 0;  // set by fill

    // `expected` only spares reallocation.
    Batch(size_t levels, const Capacity& expected);

    // Each appends filler, for the caller to overwrite, and returns where that starts.
    size_t add_tokens(size_t count, int32_t id);
    size_t add_targets(size_t count);
    void end_sequence();

    // Filler goes in sequences that see no keys, so kernels need no case for it.
    void fill(const Capacity& capacity, int32_t pad, size_t max_length);
};
