// The sequences that are packed in samples, as objectives read them.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "batch.h"
#include "vocabulary.h"

// The fields are explained in megabpdec/data/packing.py.
struct Samples {
    const int32_t *ids, *positions;
    const int64_t *numbers, *mask_seeds;
    const int32_t* pair_labels;  // null unless the sequences are pairs
    int64_t count, length, max_pairs;
};

struct Sequence {
    const int32_t* ids;  // before masking
    int length;
    int slot;  // where it starts in its sample. Draws are numbered by slot, so no two sequences share one
    uint64_t sample;     // the sample's number, which seeds dropout, unmasking and the mix
    uint64_t mask_seed;  // seeds the targets and their replacements
    bool is_pair = false;
    int32_t pair_label = Batch::no_label;

    std::vector<int32_t> inputs;  // what the model reads instead of `ids`
    std::vector<int> targets;     // positions, in any order

    // The counter of a draw, for when a sequence may need more draws than it has slots.
    uint64_t counter(uint64_t index) const { return static_cast<uint64_t>(slot) << 32 | index; }
};

template <class Visit>
void for_each_sequence(const Samples& samples, const Vocabulary& vocabulary, Batch& batch, Visit visit) {
    Sequence sequence{};
    sequence.is_pair = samples.pair_labels;
    for (int64_t sample = 0; sample < samples.count; ++sample) {
        const int32_t* positions = samples.positions + sample * samples.length;
        sequence.sample = samples.numbers[sample], sequence.mask_seed = samples.mask_seeds[sample];
        for (int start = 0, index = 0; start < samples.length && positions[start] >= 0;
             start += sequence.length, ++index) {
            // Positions count up from 0, so the end can be found by binary search.
            const int32_t* first = positions + start;
            const auto is_same_sequence = [&](const int32_t& position) { return position == &position - first; };
            sequence.length = std::partition_point(first + 1, positions + samples.length, is_same_sequence) - first;
            sequence.ids = samples.ids + sample * samples.length + start, sequence.slot = start;
            if (sequence.is_pair) {
                require(index < samples.max_pairs, "a sample holds more pairs than labels");
                sequence.pair_label = samples.pair_labels[sample * samples.max_pairs + index];
            }
            vocabulary.check_ids(sequence.ids, sequence.length);
            batch.dataset_tokens += sequence.length;
            visit(sequence);
        }
    }
}
