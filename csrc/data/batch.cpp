#include "batch.h"

#include <algorithm>
#include <numeric>

#include "require.h"

namespace {

size_t filled(int64_t used, int64_t least, int64_t multiple) {
    require(least == 0 || used <= least, "the rows outgrew the batch's fixed size");
    return (std::max({used, least, int64_t{1}}) + multiple - 1) / multiple * multiple;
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

Batch::Batch(size_t levels, const Extras& extras, const Sizes& expected) : extras(extras), limits(levels) {
    reserve(expected.tokens, input_ids, positions, token_types, dropout_keys);
    for (auto& level : limits) level.reserve(expected.tokens);
    reserve(expected.targets, target_rows, target_limits, labels, from_decoder, masked);
}

size_t Batch::add_tokens(size_t count, int32_t id) {
    const size_t first = input_ids.size();
    input_ids.resize(first + count, id);
    resize(first + count, positions, token_types, dropout_keys);
    for (auto& level : limits) level.resize(first + count);
    return first;
}

size_t Batch::add_targets(size_t count) {
    const size_t first = labels.size(), size = first + count;
    labels.resize(size, no_label);
    resize(size, target_rows, target_limits, from_decoder, masked);
    if (extras.target_inputs) resize(size, target_ids, target_positions, target_dropout_keys);
    if (extras.pair_labels) pair_labels.resize(size, no_label);
    if (extras.terms) terms.resize(size, term);
    return first;
}

void Batch::end_sequence() {
    if (extras.key_rows && key_rows.size() == static_cast<size_t>(key_offsets.back())) {
        key_rows.resize(key_rows.size() + input_ids.size() - offsets.back());
        std::iota(key_rows.begin() + key_offsets.back(), key_rows.end(), offsets.back());
    }
    note_offsets();
}

void Batch::note_offsets() {
    offsets.push_back(static_cast<int32_t>(input_ids.size()));
    key_offsets.push_back(static_cast<int32_t>(key_rows.size()));
    target_offsets.push_back(static_cast<int32_t>(labels.size()));
}

void Batch::fill(const Sizes& least, int64_t multiple, int32_t pad, size_t max_length) {
    require(max_length > 0 && multiple > 0, "the length and the multiple must be positive");
    const size_t tokens = filled(input_ids.size(), least.tokens, multiple);
    const size_t keys = extras.key_rows ? filled(key_rows.size(), least.keys, multiple) : 0;
    const size_t targets = filled(labels.size(), least.targets, multiple);
    while (input_ids.size() < tokens || key_rows.size() < keys || labels.size() < targets) {
        add_tokens(std::min(tokens - input_ids.size(), max_length), pad);
        key_rows.resize(std::min(keys, key_rows.size() + max_length));
        add_targets(std::min(targets - labels.size(), max_length));
        note_offsets();
    }
}
