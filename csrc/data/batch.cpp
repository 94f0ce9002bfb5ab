#include "batch.h"

#include <algorithm>

namespace {

size_t filled(int64_t used, int64_t least, int64_t multiple) {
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

Batch::Batch(size_t levels, const Capacity& expected) : limits(levels) {
    const size_t tokens = filled(0, expected.tokens, expected.multiple);
    reserve(tokens, input_ids, positions, token_types, dropout_keys);
    for (auto& level : limits) level.reserve(tokens);
    reserve(filled(0, expected.targets, expected.multiple), target_rows, target_limits, labels, from_decoder, masked);
}

size_t Batch::add_tokens(size_t count, int32_t id) {
    const size_t first = input_ids.size();
    input_ids.resize(first + count, id);
    resize(first + count, positions, token_types, dropout_keys);
    for (auto& level : limits) level.resize(first + count);
    return first;
}

size_t Batch::add_targets(size_t count) {
    const size_t first = labels.size();
    labels.resize(first + count, no_label);
    resize(first + count, target_rows, target_limits, from_decoder, masked);
    return first;
}

void Batch::end_sequence() {
    offsets.push_back(static_cast<int32_t>(input_ids.size()));
    target_offsets.push_back(static_cast<int32_t>(labels.size()));
}

void Batch::fill(const Capacity& capacity, int32_t pad, size_t max_length) {
    real_tokens = input_ids.size(), real_targets = labels.size();
    const size_t tokens = filled(real_tokens, capacity.tokens, capacity.multiple);
    const size_t targets = filled(real_targets, capacity.targets, capacity.multiple);
    while (input_ids.size() < tokens || labels.size() < targets) {
        add_tokens(std::min(tokens - input_ids.size(), max_length), pad);
        add_targets(std::min(targets - labels.size(), max_length));
        end_sequence();
    }
}
