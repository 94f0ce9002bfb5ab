#include "batch.h"

#include <algorithm>
#include <numeric>

#include "require.h"

namespace {

size_t padded_size(int64_t used, int64_t min_size, int64_t multiple) {
    require(min_size == 0 || used <= min_size, "the samples outgrew the batch's fixed size");
    return (std::max({used, min_size, int64_t{1}}) + multiple - 1) / multiple * multiple;
}

template <class... Fields>
void reserve(size_t size, Fields&... fields) {
    (fields.reserve(size), ...);
}

template <class... Fields>
void resize(size_t size, Fields&... fields) {
    (fields.resize(size), ...);
}

}  // namespace

Batch::Batch(size_t levels, const OptionalFields& has, const Sizes& expected) : has(has), key_limits(levels) {
    reserve(expected.tokens, input_ids, positions, token_types, dropout_seeds);
    for (auto& level : key_limits) level.reserve(expected.tokens);
    reserve(expected.targets, target_indices, target_key_limits, labels, from_decoder, masked);
}

size_t Batch::add_tokens(size_t count, int32_t id) {
    const size_t first = input_ids.size();
    input_ids.resize(first + count, id);
    resize(first + count, positions, token_types, dropout_seeds);
    for (auto& level : key_limits) level.resize(first + count);
    return first;
}

size_t Batch::add_targets(size_t count) {
    const size_t first = labels.size(), size = first + count;
    labels.resize(size, no_label);
    resize(size, target_indices, target_key_limits, from_decoder, masked);
    if (has.target_inputs) resize(size, target_ids, target_positions, target_dropout_seeds);
    if (has.pair_labels) pair_labels.resize(size, no_label);
    if (has.target_terms) target_terms.resize(size, term);
    return first;
}

void Batch::end_sequence() {
    if (has.key_indices && key_indices.size() == static_cast<size_t>(key_cu_seqlens.back())) {
        key_indices.resize(key_indices.size() + input_ids.size() - cu_seqlens.back());
        std::iota(key_indices.begin() + key_cu_seqlens.back(), key_indices.end(), cu_seqlens.back());
    }
    append_cu_seqlens();
}

void Batch::append_cu_seqlens() {
    cu_seqlens.push_back(static_cast<int32_t>(input_ids.size()));
    key_cu_seqlens.push_back(static_cast<int32_t>(key_indices.size()));
    target_cu_seqlens.push_back(static_cast<int32_t>(labels.size()));
}

void Batch::pad(const Sizes& min_sizes, int64_t multiple, int32_t pad_id, size_t max_seqlen) {
    require(max_seqlen > 0 && multiple > 0, "the length and the multiple must be positive");
    const size_t tokens = padded_size(input_ids.size(), min_sizes.tokens, multiple);
    const size_t keys = has.key_indices ? padded_size(key_indices.size(), min_sizes.keys, multiple) : 0;
    const size_t targets = padded_size(labels.size(), min_sizes.targets, multiple);
    while (input_ids.size() < tokens || key_indices.size() < keys || labels.size() < targets) {
        add_tokens(std::min(tokens - input_ids.size(), max_seqlen), pad_id);
        key_indices.resize(std::min(keys, key_indices.size() + max_seqlen));
        add_targets(std::min(targets - labels.size(), max_seqlen));
        append_cu_seqlens();
    }
}
