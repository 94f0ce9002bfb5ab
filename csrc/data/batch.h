// The batch description under construction. Its fields are explained in megabpdec/objectives/batch.py.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

struct Sizes {
    int64_t tokens, keys, targets;
};

// The fields that only some runs have.
struct Extras {
    bool key_rows, target_inputs, pair_labels, terms;
};

struct Batch {
    static constexpr int32_t no_label = -100;

    const Extras extras;
    int32_t term = 0;  // of the targets that are added next
    int64_t text = 0;  // the tokens read from rows

    std::vector<int32_t> input_ids, positions, token_types, dropout_keys, offsets{0};
    std::vector<std::vector<int32_t>> limits;
    std::vector<int32_t> key_rows, key_offsets{0};
    std::vector<int32_t> target_rows, target_limits, target_offsets{0};
    std::vector<int32_t> target_ids, target_positions, target_dropout_keys, terms;
    std::vector<int64_t> labels, pair_labels;
    std::vector<double> from_decoder;
    std::vector<uint8_t> masked;

    // `expected` only spares reallocation.
    Batch(size_t levels, const Extras& extras, const Sizes& expected);

    // Each appends filler, for the caller to overwrite, and returns where that starts.
    size_t add_tokens(size_t count, int32_t id);
    size_t add_targets(size_t count);
    // A sequence for which nothing was put in `key_rows` has all its tokens as keys.
    void end_sequence();

    // Filler goes in sequences that see no keys, so kernels need no case for it. A size of 0 asks for no least size.
    void fill(const Sizes& least, int64_t multiple, int32_t pad, size_t max_length);

private:
    void note_offsets();
};
