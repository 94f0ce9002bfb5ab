// A batch under construction. Its fields have the names of those in megabpdec/objectives/batch.py.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

struct Sizes {
    int64_t tokens, keys, targets;
};

// The fields that only some runs have.
struct OptionalFields {
    bool key_indices, target_inputs, pair_labels, target_terms;
};

struct Batch {
    static constexpr int32_t no_label = -100;

    const OptionalFields has;
    int32_t term = 0;  // the loss term of the targets that are added next
    int64_t dataset_tokens = 0;  // tokens read from samples, before the objective changed them

    std::vector<int32_t> input_ids, positions, token_types, dropout_seeds, cu_seqlens{0};
    std::vector<std::vector<int32_t>> key_limits;
    std::vector<int32_t> key_indices, key_cu_seqlens{0};
    std::vector<int32_t> target_indices, target_key_limits, target_cu_seqlens{0};
    std::vector<int32_t> target_ids, target_positions, target_dropout_seeds, target_terms;
    std::vector<int64_t> labels, pair_labels;
    std::vector<double> from_decoder;
    std::vector<uint8_t> masked;

    // `levels` is the number of sets of key limits. Memory is reserved for `expected`, which is not a limit.
    Batch(size_t levels, const OptionalFields& has, const Sizes& expected);

    // Each appends padding for the caller to overwrite, and returns its first index.
    size_t add_tokens(size_t count, int32_t id);
    size_t add_targets(size_t count);
    // If the sequence added nothing to `key_indices`, all its tokens are keys.
    void end_sequence();

    // Pads to `min_sizes` (0: no fixed size), then to a multiple. Padding goes in sequences whose key limits are 0,
    // so kernels need no special case for it.
    void pad(const Sizes& min_sizes, int64_t multiple, int32_t pad_id, size_t max_seqlen);

private:
    void append_cu_seqlens();
};
