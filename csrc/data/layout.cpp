#include "layout.h"

#include <algorithm>
#include <numeric>

#include "wide.h"

namespace {

WIDE void draw_dropout_keys(Draws draws, int slot, int count, int32_t* keys) { draws.dropout_keys(slot, count, keys); }

}  // namespace

void MaskedLayout::add(const Sequence& sequence) {
    find_hidden(sequence, Draws(seed_, sequence.sample, Purpose::reveal));
    sort_hidden();
    const size_t first_token = add_tokens(sequence, Draws(seed_, sequence.sample, Purpose::token_key));
    if (sequence.is_pair) add_pair(sequence, first_token);
    add_targets(sequence, first_token, Draws(seed_, sequence.sample, Purpose::mix));
    batch_.end_sequence();
}

// [CLS] is never hidden, so it is still the first token. It is a target without a label of the vocabulary's.
void MaskedLayout::add_pair(const Sequence& sequence, size_t first_token) {
    const int first_sep = std::find(sequence.ids, sequence.ids + sequence.length, vocabulary_.sep_id) - sequence.ids;
    const auto positions = batch_.positions.begin() + first_token;
    std::transform(positions, positions + sequence.length, batch_.token_types.begin() + first_token,
                   [&](int32_t position) { return position > first_sep; });
    if (!batch_.extras.pair_labels || sequence.pair_label == Batch::no_label) return;
    const size_t target = batch_.add_targets(1);
    batch_.target_rows[target] = first_token;
    batch_.target_limits[target] = batch_.limits.back()[first_token];
    batch_.pair_labels[target] = sequence.pair_label;
}

void MaskedLayout::find_hidden(const Sequence& sequence, const Draws& reveal) {
    roles_.assign(sequence.length, context);
    unsorted_.resize(sequence.targets.size());
    const bool hides_targets = visibility_.hide == Hide::targets, hides_masks = visibility_.hide == Hide::mask;
    Hidden* next = unsorted_.data();
    for (const int position : sequence.targets) {
        const bool is_hidden = hides_targets | (hides_masks & (sequence.inputs[position] == vocabulary_.mask_id));
        roles_[position] = is_hidden ? hidden_target : visible_target;
        *next = {reveal.uniform(sequence.slot + position), position};
        next += is_hidden;
    }
    unsorted_.resize(next - unsorted_.data());
}

// The draws are uniform, so buckets leave insertion little to do. A comparison sort would mispredict often.
void MaskedLayout::sort_hidden() {
    const int count = unsorted_.size(), buckets = 2 * count;
    const auto bucket = [&](const Hidden& token) { return static_cast<int>(token.first * buckets); };
    bucket_starts_.assign(buckets + 2, 0);
    for (const Hidden& token : unsorted_) ++bucket_starts_[bucket(token) + 1];
    std::partial_sum(bucket_starts_.begin(), bucket_starts_.end(), bucket_starts_.begin());
    hidden_.resize(count);
    for (const Hidden& token : unsorted_) hidden_[bucket_starts_[bucket(token)]++] = token;
    for (int end = 1; end < count; ++end)
        for (int i = end; i > 0 && hidden_[i] < hidden_[i - 1]; --i) std::swap(hidden_[i], hidden_[i - 1]);
}

size_t MaskedLayout::add_tokens(const Sequence& sequence, const Draws& token_key) {
    const int length = sequence.length;
    keys_.resize(length);
    draw_dropout_keys(token_key, sequence.slot, length, keys_.data());

    const size_t first = batch_.add_tokens(length, vocabulary_.pad_id);
    int32_t *positions = &batch_.positions[first], *ids = &batch_.input_ids[first], *keys = &batch_.dropout_keys[first];
    const auto put = [&](size_t place, size_t position) {
        positions[place] = position, ids[place] = sequence.inputs[position], keys[place] = keys_[position];
    };
    size_t visible = 0;
#pragma GCC unroll 4
    for (int position = 0; position < length; ++position) {
        put(visible, position);  // a hidden one is overwritten by the next
        visible += roles_[position] != hidden_target;
    }
    for (size_t i = 0; i < hidden_.size(); ++i) put(visible + i, hidden_[i].second);

    for (size_t level = 0; level < batch_.limits.size(); ++level) {
        const double share = level == 0 ? 0 : visibility_.unmask[level - 1];
        const auto is_revealed = [&](const Hidden& token) { return token.first < share; };
        const int32_t revealed = std::partition_point(hidden_.begin(), hidden_.end(), is_revealed) - hidden_.begin();
        std::fill_n(&batch_.limits[level][first], length, visible + revealed);
    }
    return first;
}

void MaskedLayout::add_targets(const Sequence& sequence, size_t first_token, const Draws& mix) {
    const int count = sequence.targets.size(), length = sequence.length;
    const int32_t* positions = &batch_.positions[first_token];
    // The hidden ones end the sequence, and any others lie among its context.
    const int hidden = hidden_.size();
    places_.resize(count);
    for (int place = 0, found = 0; found < count - hidden; ++place) {
        places_[found] = place;
        found += roles_[positions[place]] == visible_target;
    }
    std::iota(places_.end() - hidden, places_.end(), length - hidden);

    const size_t first = batch_.add_targets(count);
    std::fill_n(batch_.target_limits.begin() + first, count, batch_.limits.back()[first_token]);
    for (int i = 0; i < count; ++i) {
        const int position = positions[places_[i]];
        batch_.target_rows[first + i] = first_token + places_[i];
        batch_.labels[first + i] = sequence.ids[position];
        batch_.from_decoder[first + i] = visibility_.decoder_weight(mix, sequence.slot, position);
    }
    // Apart, because a store of a byte makes the compiler load every pointer again.
    const auto is_masked = [positions, inputs = sequence.inputs.data(), mask = vocabulary_.mask_id](int place) {
        return inputs[positions[place]] == mask;
    };
    std::transform(places_.begin(), places_.end(), batch_.masked.begin() + first, is_masked);
}
