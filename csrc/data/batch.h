// The batch description under construction. Its fields are explained in megabpdec/objectives/batch.py.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "bindings.h"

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

    explicit Batch(size_t levels) : limits(levels) {}

    void end_sequence() {
        offsets.push_back(static_cast<int32_t>(input_ids.size()));
        target_offsets.push_back(static_cast<int32_t>(labels.size()));
    }

    // Filler goes in sequences that see no keys, so kernels need no case for it.
    void fill(const Capacity& capacity, int32_t pad, size_t max_length) {
        const auto filled = [&](int64_t used, int64_t least) {
            return size_t((std::max({used, least, int64_t{1}}) + capacity.multiple - 1) / capacity.multiple * capacity.multiple);
        };
        const size_t all_tokens = filled(input_ids.size(), capacity.tokens);
        const size_t all_targets = filled(labels.size(), capacity.targets);
        while (input_ids.size() < all_tokens || labels.size() < all_targets) {
            resize_tokens(std::min(all_tokens, input_ids.size() + max_length), pad);
            resize_targets(std::min(all_targets, labels.size() + max_length));
            end_sequence();
        }
    }

    void resize_tokens(size_t size, int32_t id) {
        input_ids.resize(size, id);
        for (auto* field : {&positions, &token_types, &dropout_keys}) field->resize(size);
        for (auto& level : limits) level.resize(size);
    }

    void resize_targets(size_t size) {
        labels.resize(size, no_label);
        target_rows.resize(size);
        target_limits.resize(size);
        from_decoder.resize(size);
        masked.resize(size);
    }

    py::dict to_python() && {
        py::list levels;
        for (auto& level : limits) levels.append(to_array(std::move(level)));
        using namespace py::literals;
        return py::dict("input_ids"_a = to_array(std::move(input_ids)), "positions"_a = to_array(std::move(positions)),
                        "token_types"_a = to_array(std::move(token_types)),
                        "dropout_keys"_a = to_array(std::move(dropout_keys)),
                        "offsets"_a = to_array(std::move(offsets)), "limits"_a = levels,
                        "target_rows"_a = to_array(std::move(target_rows)),
                        "target_limits"_a = to_array(std::move(target_limits)),
                        "target_offsets"_a = to_array(std::move(target_offsets)),
                        "labels"_a = to_array(std::move(labels)), "from_decoder"_a = to_array(std::move(from_decoder)),
                        "masked"_a = to_array(std::move(masked)).view("bool"));
    }
};
