#include "masking.h"

#include <algorithm>

namespace {

void replace_targets(const Masking& masking, const Context& context, Sequence& sequence) {
    const Draws kinds(context.seed, sequence.mask_seed, Purpose::replacement);
    const Draws random_ids(context.seed, sequence.mask_seed, Purpose::random_id);
    const std::vector<int32_t>& ordinary_ids = context.vocabulary.ordinary_ids;
    const double replaced_share = masking.mask_share + masking.random_share;
    const bool by_span = masking.unit.kind == Unit::span;
    if (by_span) std::sort(sequence.targets.begin(), sequence.targets.end());

    sequence.inputs.assign(sequence.ids, sequence.ids + sequence.length);
    int previous = -2, drawn_at = 0;
    for (const int position : sequence.targets) {
        const int slot = sequence.slot + position;
        if (!by_span || position != previous + 1) drawn_at = slot;
        previous = position;
        const double kind = kinds.uniform(drawn_at);
        int32_t& input = sequence.inputs[position];
        if (kind < masking.mask_share)
            input = context.vocabulary.mask_id;
        else if (kind < replaced_share)
            input = ordinary_ids[random_ids.below(slot, ordinary_ids.size())];
    }
}

}  // namespace

void Masking::add(Batch& batch, const Context& context, const Samples& samples, double rate) const {
    TargetChooser chooser(unit, context.vocabulary, rate, context.seed);
    MaskedLayout layout(context, batch);
    for_each_sequence(samples, context.vocabulary, batch, [&](Sequence& sequence) {
        chooser.choose(sequence);
        replace_targets(*this, context, sequence);
        layout.add(sequence);
    });
}
