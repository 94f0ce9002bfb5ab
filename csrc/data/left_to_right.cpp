#include "left_to_right.h"

#include <algorithm>
#include <cmath>
#include <iterator>
#include <utility>

namespace {

// `rewrite` turns each sequence into a source, which is read, and a continuation, which is predicted.
template <class Rewrite>
void add_rewritten(Batch& batch, const Context& context, const Samples& samples, Rewrite rewrite) {
    OrderedLayout layout(context, batch);
    Ids source, continuation;
    for_each_sequence(samples, context.vocabulary, batch, [&](const Sequence& sequence) {
        source.clear(), continuation.clear();
        rewrite(sequence, source, continuation);
        layout.add_continued(source, continuation, sequence);
    });
}

void append(Ids& to, const int32_t* first, const int32_t* end) { to.insert(to.end(), first, end); }

// The ends of `count` runs that cover `total` tokens, all such cuts equally likely (Floyd's subset sampling).
void draw_run_ends(int total, int count, const Draws& draws, uint64_t counter, std::vector<int>& ends) {
    ends.clear();
    for (int last = total - count + 1; last < total; ++last) {
        const int cut = 1 + draws.below(counter + last, last);
        const auto at = std::lower_bound(ends.begin(), ends.end(), cut);
        at != ends.end() && *at == cut ? ends.insert(ends.end(), last) : ends.insert(at, cut);
    }
    ends.push_back(total);
}

}  // namespace

void Causal::add(Batch& batch, const Context& context, const Samples& samples, double) const {
    OrderedLayout layout(context, batch);
    Ids rest;
    for_each_sequence(samples, context.vocabulary, batch, [&](const Sequence& sequence) {
        const int32_t *first = sequence.ids, *last = first + sequence.length - 1;
        if (forward) {
            rest.assign(first + 1, last + 1);
            layout.add_continued({*first}, rest, sequence);
        }
        if (backward) {
            rest.assign(std::make_reverse_iterator(last), std::make_reverse_iterator(first));
            layout.add_continued({*last}, rest, sequence, true);
        }
    });
}

void Prefix::add(Batch& batch, const Context& context, const Samples& samples, double) const {
    add_rewritten(batch, context, samples, [&](const Sequence& sequence, Ids& source, Ids& continuation) {
        const int longest = std::max<int>(1, std::nearbyint(suffix * (sequence.length - 1)));
        const int predicted =
            1 + Draws(context.seed, sequence.mask_seed, Purpose::choice).below(sequence.slot, longest);
        const int32_t *end = sequence.ids + sequence.length, *cut = std::max(sequence.ids + 1, end - predicted);
        append(source, sequence.ids, cut);
        append(continuation, cut, end);
        if (batch.has.target_inputs) source.push_back(context.vocabulary.sep_id);  // as a tokenizer ends an input
    });
}

// Each document's part is corrupted on its own, since a [SEP] in a span would read as the end of the continuation.
void SpanCorruption::add(Batch& batch, const Context& context, const Samples& samples, double rate) const {
    const int32_t sep = context.vocabulary.sep_id;
    std::vector<int> kept_ends, noise_ends;
    add_rewritten(batch, context, samples, [&](const Sequence& sequence, Ids& source, Ids& continuation) {
        const Draws kept_cuts(context.seed, sequence.mask_seed, Purpose::choice);
        const Draws noise_cuts(context.seed, sequence.mask_seed, Purpose::span_length);
        const int32_t* end = sequence.ids + sequence.length;
        auto sentinel = sentinels.begin();
        const int32_t* first_text = sequence.ids + context.vocabulary.has_cls();
        append(source, sequence.ids, first_text);
        for (const int32_t *text = first_text, *stop; text < end; text = stop + 1) {
            stop = std::find(text, end, sep);
            const int length = stop - text, unused = sentinels.end() - sentinel;
            if (length > 1 && unused > 0) {
                const int noise = std::clamp<int>(std::nearbyint(rate * length), 1, length - 1), kept = length - noise;
                const int spans =
                    std::clamp<int>(std::nearbyint(noise / mean_span), 1, std::min({noise, kept, unused}));
                const uint64_t counter = sequence.slot + (text - sequence.ids);
                draw_run_ends(kept, spans, kept_cuts, counter, kept_ends);
                draw_run_ends(noise, spans, noise_cuts, counter, noise_ends);
                const int32_t* start = text;
                for (int span = 0; span < spans; ++span, ++sentinel) {
                    const int32_t* cut = start + kept_ends[span] + (span ? noise_ends[span - 1] : 0);
                    append(source, text, cut);
                    source.push_back(*sentinel), continuation.push_back(*sentinel);
                    append(continuation, cut, text = start + kept_ends[span] + noise_ends[span]);
                }
            }
            append(source, text, std::min(stop + 1, end));
        }
        continuation.push_back(sep);
    });
}

void CausalMasking::add(Batch& batch, const Context& context, const Samples& samples, double) const {
    require(span_count_cdf.size() == sentinels.size() + 1, "need a sentinel for each span");
    std::vector<std::pair<int, int>> spans;
    add_rewritten(batch, context, samples, [&](const Sequence& sequence, Ids& source, Ids& continuation) {
        const int length = sequence.length - 2;  // the spans leave the first token and the last [SEP] in place
        const double draw = Draws(context.seed, sequence.mask_seed, Purpose::count).uniform(sequence.slot);
        const int count = length > 0 ? std::upper_bound(span_count_cdf.begin(), span_count_cdf.end() - 1, draw) -
                                           span_count_cdf.begin()
                                     : 0;
        const Draws ends(context.seed, sequence.mask_seed, Purpose::choice);
        spans.clear();
        for (int i = 0; i < count; ++i) {
            const int one = 1 + ends.below(sequence.counter(2 * i), length);
            const int other = 1 + ends.below(sequence.counter(2 * i + 1), length);
            const int first = std::min(one, other), end = std::max(one, other) + 1;
            const auto overlaps = [&](const auto& span) { return first < span.second && span.first < end; };
            if (std::none_of(spans.begin(), spans.end(), overlaps)) spans.emplace_back(first, end);
        }
        std::sort(spans.begin(), spans.end());

        source.push_back(sequence.ids[0]);
        int done = 1;
        for (size_t i = 0; i < spans.size(); done = spans[i++].second) {
            append(continuation, sequence.ids + done, sequence.ids + spans[i].first);
            continuation.push_back(sentinels[i]);
        }
        append(continuation, sequence.ids + done, sequence.ids + sequence.length);
        for (size_t i = 0; i < spans.size(); ++i) {
            continuation.push_back(sentinels[i]);
            append(continuation, sequence.ids + spans[i].first, sequence.ids + spans[i].second);
            continuation.push_back(end_of_span);
        }
    });
}
