#include "ordered.h"

#include <algorithm>
#include <numeric>

void OrderedLayout::add(const std::vector<Token>& tokens, const Sequence& sequence, int first) {
    const uint64_t place = sequence.place(first);
    const size_t first_row = batch_.input_ids.size();
    add_tokens(tokens, Draws(context_.seed, sequence.sample, Purpose::token_key), place);

    const Draws mix(context_.seed, sequence.sample, Purpose::mix);
    const auto is_target = [](const Token& token) { return token.label != Batch::no_label; };
    size_t target = batch_.add_targets(std::count_if(tokens.begin(), tokens.end(), is_target));
    for (size_t i = 0; i < tokens.size(); ++i) {
        if (!is_target(tokens[i])) continue;
        batch_.target_rows[target] = first_row + i;
        batch_.target_limits[target] = tokens[i].limit;
        batch_.labels[target] = tokens[i].label;
        batch_.from_decoder[target] = context_.visibility.decoder_weight(mix, place, i);
        batch_.masked[target++] = !context_.vocabulary.is_special[tokens[i].label];
    }
    batch_.end_sequence();
}

void OrderedLayout::add_continued(const Ids& source, const Ids& continuation, const Sequence& sequence,
                                  bool is_reversed) {
    const bool is_apart = batch_.extras.target_inputs;
    const int32_t given = source.size(), length = given + (is_apart ? 0 : continuation.size());
    tokens_.resize(length);
    for (int32_t i = 0; i < length; ++i) {
        const bool predicts = i + 1 >= given && i + 1 < length;
        tokens_[i] = {i < given ? source[i] : continuation[i - given], is_reversed ? length - 1 - i : i,
                      std::max(given, i + 1), predicts ? continuation[i + 1 - given] : Batch::no_label};
    }
    if (!is_apart) return add(tokens_, sequence, is_reversed * length);

    const Draws token_key(context_.seed, sequence.sample, Purpose::token_key);
    add_tokens(tokens_, token_key, sequence.place(0));
    add_decoder_inputs(continuation, given, token_key, sequence.place(given));
    batch_.end_sequence();
}

void OrderedLayout::add_tokens(const std::vector<Token>& tokens, const Draws& token_key, uint64_t place) {
    const size_t count = tokens.size(), first = batch_.add_tokens(count, context_.vocabulary.pad_id);
    int32_t *ids = batch_.input_ids.data() + first, *positions = batch_.positions.data() + first;
    int32_t* limits = batch_.limits[0].data() + first;
    for (size_t i = 0; i < count; ++i)
        ids[i] = tokens[i].id, positions[i] = tokens[i].position, limits[i] = tokens[i].limit;
    for (size_t level = 1; level < batch_.limits.size(); ++level)
        std::copy_n(limits, count, batch_.limits[level].data() + first);
    token_key.dropout_keys(place, count, batch_.dropout_keys.data() + first);
    if (batch_.extras.key_rows)
        for (size_t i = 0; i < count; ++i)
            if (tokens[i].is_key) batch_.key_rows.push_back(first + i);
}

// The decoder starts from [CLS], and reads each label after it has predicted it.
void OrderedLayout::add_decoder_inputs(const Ids& continuation, int32_t limit, const Draws& token_key, uint64_t place) {
    const size_t count = continuation.size(), first = batch_.add_targets(count);
    for (size_t i = 0; i < count; ++i) {
        batch_.target_ids[first + i] = i == 0 ? context_.vocabulary.cls_id : continuation[i - 1];
        batch_.target_positions[first + i] = i;
        batch_.target_limits[first + i] = limit;
        batch_.labels[first + i] = continuation[i];
        batch_.from_decoder[first + i] = 1;
        batch_.masked[first + i] = !context_.vocabulary.is_special[continuation[i]];
    }
    token_key.dropout_keys(place, count, batch_.target_dropout_keys.data() + first);
}
