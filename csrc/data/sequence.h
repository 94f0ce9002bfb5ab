// One sequence of a row, on its way from text to a batch.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "batch.h"
#include "vocabulary.h"

// Explained in megabpdec/data/packing.py.
struct Rows {
    const int32_t *ids, *positions;
    const int64_t *samples, *keys;
    const int32_t* pair_labels;  // null unless the sequences are pairs
    int64_t count, length, most_pairs;
};

struct Sequence {
    const int32_t* ids;  // as written
    int length;
    int slot;  // of its first token in the row. A draw is placed by a slot, so no two sequences share one
    uint64_t sample, key;  // its row's. The key draws the targets and their replacements, and the sample the rest
    bool is_pair = false;
    int32_t pair_label = Batch::no_label;

    std::vector<int32_t> inputs;  // what the model reads in place of `ids`
    std::vector<int> targets;     // positions, in any order

    // For draws of which a sequence can need more than it has slots.
    uint64_t place(uint64_t index) const { return static_cast<uint64_t>(slot) << 32 | index; }
};

template <class Visit>
void for_each_sequence(const Rows& rows, const Vocabulary& vocabulary, Batch& batch, Visit visit) {
    Sequence sequence{};
    sequence.is_pair = rows.pair_labels;
    for (int64_t row = 0; row < rows.count; ++row) {
        const int32_t* positions = rows.positions + row * rows.length;
        sequence.sample = rows.samples[row], sequence.key = rows.keys[row];
        for (int start = 0, index = 0; start < rows.length && positions[start] >= 0; start += sequence.length, ++index) {
            // Positions count up from 0, so the end can be found by halving.
            const int32_t* first = positions + start;
            const auto goes_on = [&](const int32_t& position) { return position == &position - first; };
            sequence.length = std::partition_point(first + 1, positions + rows.length, goes_on) - first;
            sequence.ids = rows.ids + row * rows.length + start, sequence.slot = start;
            if (sequence.is_pair) {
                require(index < rows.most_pairs, "a row holds more pairs than labels");
                sequence.pair_label = rows.pair_labels[row * rows.most_pairs + index];
            }
            vocabulary.check_ids(sequence.ids, sequence.length);
            batch.text += sequence.length;
            visit(sequence);
        }
    }
}
