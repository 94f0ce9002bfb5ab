#include "masked_layout.h"

#include <algorithm>
#include <numeric>

#include "wide.h"

namespace {

WIDE void draw_dropout_seeds(Draws draws, int slot, int count, int32_t* seeds) {
    draws.dropout_seeds(slot, count, seeds);
}

}  // namespace

void MaskedLayout::add(const Sequence& sequence) {
    find_hidden(sequence, Draws(seed_, sequence.sample, Purpose::reveal));
    sort_hidden();
    const size_t first_token = add_tokens(sequence, Draws(seed_, sequence.sample, Purpose::token_seed));
    if (sequence.is_pair) add_pair(sequence, first_token);
    add_targets(sequence, first_token, Draws(seed_, sequence.sample, Purpose::mix));
    batch_.end_sequence();
}

// [CLS] is never hidden, so it is still the first token. It is a target with a pair label and no token label.
void MaskedLayout::add_pair(const Sequence& sequence, size_t first_token) {
    const int first_sep = std::find(sequence.ids, sequence.ids + sequence.length, vocabulary_.sep_id) - sequence.ids;
    const auto positions = batch_.positions.begin() + first_token;
    std::transform(positions, positions + sequence.length, batch_.token_types.begin() + first_token,
                   [&](int32_t position) { return position > first_sep; });
    if (!batch_.has.pair_labels || sequence.pair_label == Batch::no_label) return;
    const size_t target = batch_.add_targets(1);
    batch_.target_indices[target] = first_token;
    batch_.target_key_limits[target] = batch_.key_limits.back()[first_token];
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

// Bucket sort, then insertion sort. The draws are uniform, and a comparison sort would often mispredict branches.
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

size_t MaskedLayout::add_tokens(const Sequence& sequence, const Draws& token_seed) {
    const int length = sequence.length;
    seeds_.resize(length);
    draw_dropout_seeds(token_seed, sequence.slot, length, seeds_.data());

    const size_t first = batch_.add_tokens(length, vocabulary_.pad_id);
    int32_t *positions = &batch_.positions[first], *ids = &batch_.input_ids[first],
            *seeds = &batch_.dropout_seeds[first];
    const auto put = [&](size_t index, size_t position) {
        positions[index] = position, ids[index] = sequence.inputs[position], seeds[index] = seeds_[position];
    };
    size_t visible = 0;
#pragma GCC unroll 4
    for (int position = 0; position < length; ++position) {
        put(visible, position);  // a hidden token is overwritten by the next
        visible += roles_[position] != hidden_target;
    }
    for (size_t i = 0; i < hidden_.size(); ++i) put(visible + i, hidden_[i].second);

    for (size_t level = 0; level < batch_.key_limits.size(); ++level) {
        const double share = level == 0 ? 0 : visibility_.unmask[level - 1];
        const auto is_revealed = [&](const Hidden& token) { return token.first < share; };
        const int32_t revealed = std::partition_point(hidden_.begin(), hidden_.end(), is_revealed) - hidden_.begin();
        std::fill_n(&batch_.key_limits[level][first], length, visible + revealed);
    }
    return first;
}

void MaskedLayout::add_targets(const Sequence& sequence, size_t first_token, const Draws& mix) {
    const int count = sequence.targets.size(), length = sequence.length;
    const int32_t* positions = &batch_.positions[first_token];
    // Hidden targets are at the end of the sequence. Visible ones lie among the other tokens.
    const int hidden = hidden_.size();
    indices_.resize(count);
    for (int index = 0, found = 0; found < count - hidden; ++index) {
        indices_[found] = index;
        found += roles_[positions[index]] == visible_target;
    }
    std::iota(indices_.end() - hidden, indices_.end(), length - hidden);

    const size_t first = batch_.add_targets(count);
    std::fill_n(batch_.target_key_limits.begin() + first, count, batch_.key_limits.back()[first_token]);
    for (int i = 0; i < count; ++i) {
        const int position = positions[indices_[i]];
        batch_.target_indices[first + i] = first_token + indices_[i];
        batch_.labels[first + i] = sequence.ids[position];
        batch_.from_decoder[first + i] = visibility_.decoder_weight(mix, sequence.slot, position);
    }
    // A separate loop, because a store of a byte makes the compiler load every pointer again.
    const auto is_masked = [positions, inputs = sequence.inputs.data(), mask = vocabulary_.mask_id](int index) {
        return inputs[positions[index]] == mask;
    };
    std::transform(indices_.begin(), indices_.end(), batch_.masked.begin() + first, is_masked);
}
