#include "masking.h"

#include <algorithm>

namespace {

void replace_targets(const Masker& masker, Sequence& sequence, uint64_t key) {
    const Draws kinds(masker.seed, key, Purpose::replacement), random_ids(masker.seed, key, Purpose::random_id);
    const std::vector<int32_t>& ordinary_ids = masker.vocabulary.ordinary_ids;
    const double replaced_share = masker.mask_share + masker.random_share;
    const bool by_span = masker.choice.unit == Unit::span;
    if (by_span) std::sort(sequence.targets.begin(), sequence.targets.end());

    sequence.inputs.assign(sequence.ids, sequence.ids + sequence.length);
    int previous = -2, drawn_at = 0;
    for (const int position : sequence.targets) {
        const int slot = sequence.slot + position;
        if (!by_span || position != previous + 1) drawn_at = slot;
        previous = position;
        const double kind = kinds.uniform(drawn_at);
        int32_t& input = sequence.inputs[position];
        if (kind < masker.mask_share)
            input = masker.vocabulary.mask_id;
        else if (kind < replaced_share)
            input = ordinary_ids[random_ids.below(slot, ordinary_ids.size())];
    }
}

}  // namespace

Batch Masker::mask(const Rows& rows, const int64_t* keys, double rate, const Capacity& capacity) const {
    require(rows.length > 0 && capacity.multiple > 0, "the length and the multiple must be positive");
    require(rate >= 0 && rate <= 1, "the rate must be between 0 and 1");
    require(choice.unit == Unit::token || vocabulary.knows_words(), "need to know where words break");
    const int64_t most_targets = rows.count * (static_cast<int64_t>(rate * rows.length) + 1);
    Batch batch(1 + visibility.unmask.size(), {std::max(capacity.tokens, rows.count * rows.length),
                                               std::max(capacity.targets, most_targets), capacity.multiple});
    TargetChooser chooser(choice, vocabulary, rate);
    Layout layout(visibility, vocabulary, seed, batch);
    Sequence sequence{};
    for (int64_t row = 0; row < rows.count; ++row) {
        chooser.start_row(seed, keys[row]);
        for_each_sequence(rows.positions + row * rows.length, rows.length, [&](int slot, int length) {
            sequence.ids = rows.ids + row * rows.length + slot, sequence.length = length, sequence.slot = slot;
            vocabulary.check_ids(sequence.ids, length);
            chooser.choose(sequence);
            replace_targets(*this, sequence, keys[row]);
            layout.add(sequence, rows.samples[row]);
        });
    }
    batch.fill(capacity, vocabulary.pad_id, rows.length);
    return batch;
}
