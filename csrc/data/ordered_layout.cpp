#include "ordered_layout.h"

#include <algorithm>
#include <numeric>

void OrderedLayout::add(const std::vector<Token>& tokens, const Sequence& sequence, int first) {
    const uint64_t counter = sequence.counter(first);
    const size_t first_index = batch_.input_ids.size();
    add_tokens(tokens, Draws(context_.seed, sequence.sample, Purpose::token_seed), counter);

    const Draws mix(context_.seed, sequence.sample, Purpose::mix);
    const auto is_target = [](const Token& token) { return token.label != Batch::no_label; };
    size_t target = batch_.add_targets(std::count_if(tokens.begin(), tokens.end(), is_target));
    for (size_t i = 0; i < tokens.size(); ++i) {
        if (!is_target(tokens[i])) continue;
        batch_.target_indices[target] = first_index + i;
        batch_.target_key_limits[target] = tokens[i].key_limit;
        batch_.labels[target] = tokens[i].label;
        batch_.from_decoder[target] = context_.visibility.decoder_weight(mix, counter, i);
        batch_.masked[target++] = !context_.vocabulary.is_special[tokens[i].label];
    }
    batch_.end_sequence();
}

void OrderedLayout::add_continued(const Ids& source, const Ids& continuation, const Sequence& sequence,
                                  bool is_reversed) {
    const bool is_seq2seq = batch_.has.target_inputs;
    const int32_t given = source.size(), length = given + (is_seq2seq ? 0 : continuation.size());
    tokens_.resize(length);
    for (int32_t i = 0; i < length; ++i) {
        const bool predicts = i + 1 >= given && i + 1 < length;
        tokens_[i] = {i < given ? source[i] : continuation[i - given], is_reversed ? length - 1 - i : i,
                      std::max(given, i + 1), predicts ? continuation[i + 1 - given] : Batch::no_label};
    }
    if (!is_seq2seq) return add(tokens_, sequence, is_reversed * length);

    const Draws token_seed(context_.seed, sequence.sample, Purpose::token_seed);
    add_tokens(tokens_, token_seed, sequence.counter(0));
    add_decoder_inputs(continuation, given, token_seed, sequence.counter(given));
    batch_.end_sequence();
}

void OrderedLayout::add_tokens(const std::vector<Token>& tokens, const Draws& token_seed, uint64_t counter) {
    const size_t count = tokens.size(), first = batch_.add_tokens(count, context_.vocabulary.pad_id);
    int32_t *ids = batch_.input_ids.data() + first, *positions = batch_.positions.data() + first;
    int32_t* key_limits = batch_.key_limits[0].data() + first;
    for (size_t i = 0; i < count; ++i)
        ids[i] = tokens[i].id, positions[i] = tokens[i].position, key_limits[i] = tokens[i].key_limit;
    for (size_t level = 1; level < batch_.key_limits.size(); ++level)
        std::copy_n(key_limits, count, batch_.key_limits[level].data() + first);
    token_seed.dropout_seeds(counter, count, batch_.dropout_seeds.data() + first);
    if (batch_.has.key_indices)
        for (size_t i = 0; i < count; ++i)
            if (tokens[i].is_key) batch_.key_indices.push_back(first + i);
}

// The decoder reads each label after it has predicted it.
void OrderedLayout::add_decoder_inputs(const Ids& continuation, int32_t key_limit, const Draws& token_seed,
                                       uint64_t counter) {
    const size_t count = continuation.size(), first = batch_.add_targets(count);
    for (size_t i = 0; i < count; ++i) {
        batch_.target_ids[first + i] = i == 0 ? context_.vocabulary.decoder_start_id() : continuation[i - 1];
        batch_.target_positions[first + i] = i;
        batch_.target_key_limits[first + i] = key_limit;
        batch_.labels[first + i] = continuation[i];
        batch_.from_decoder[first + i] = 1;
        batch_.masked[first + i] = !context_.vocabulary.is_special[continuation[i]];
    }
    token_seed.dropout_seeds(counter, count, batch_.target_dropout_seeds.data() + first);
}
