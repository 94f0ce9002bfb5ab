#include "targets.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace {

// More pieces than this are an address, a genome or the like. As one word they might never fit the budget.
constexpr int longest_word = 32;

void count_up_to(std::vector<int>& items, size_t size) {
    items.resize(size);
    std::iota(items.begin(), items.end(), 0);
}

}  // namespace

TargetChooser::TargetChooser(const TargetUnit& unit, const Vocabulary& vocabulary, double rate, uint64_t seed)
    : unit_(unit), vocabulary_(vocabulary), rate_(rate), seed_(seed) {
    require(unit.kind == Unit::token || vocabulary.knows_words(), "need to know where words break");
}

void TargetChooser::start_sample(uint64_t mask_seed) {
    picks_ = Draws(seed_, mask_seed, Purpose::choice);
    lengths_ = Draws(seed_, mask_seed, Purpose::span_length);
    // One running fraction rounds every sequence's count without bias, and bounds the sample's total.
    unspent_ = Draws(seed_, mask_seed, Purpose::count).uniform(0);
}

void TargetChooser::choose(Sequence& sequence) {
    if (sequence.slot == 0) start_sample(sequence.mask_seed);
    sequence.targets.clear();
    find_ordinary_tokens(sequence);
    unspent_ += rate_ * ordinary_.size();
    const int budget = std::min(static_cast<size_t>(unspent_), ordinary_.size());
    if (budget == 0) return;
    if (unit_.kind == Unit::token) {
        choose_tokens(sequence, budget);
    } else {
        find_words(sequence);
        is_taken_.assign(ordinary_.size(), false);
        switch (unit_.kind) {
            case Unit::span: choose_spans(sequence, budget); break;
            case Unit::window: choose_in_windows(sequence, budget); break;
            default: choose_ngrams(sequence, budget);
        }
    }
    unspent_ -= sequence.targets.size();
}

// Here and below, a list is filtered by always writing and sometimes advancing: a branch would often be mispredicted.
void TargetChooser::find_ordinary_tokens(const Sequence& sequence) {
    const int length = sequence.length;
    ordinary_.resize(length);
    const uint8_t* is_special = vocabulary_.is_special.data();
    int* next = ordinary_.data();
#pragma GCC unroll 4
    for (int position = 0; position < length; ++position) {
        *next = position;
        next += !is_special[sequence.ids[position]];
    }
    ordinary_.resize(next - ordinary_.data());
}

void TargetChooser::find_words(const Sequence& sequence) {
    const int length = sequence.length;
    word_starts_.resize(length + 1);
    const uint8_t *is_special = vocabulary_.is_special.data(), *heads = vocabulary_.heads.data(),
                  *tails = vocabulary_.tails.data();
    int* next = word_starts_.data();
    int index = 0;
    uint8_t tail = 0;
#pragma GCC unroll 4
    for (int position = 0; position < length; ++position) {
        const int32_t id = sequence.ids[position];
        const bool is_ordinary = !is_special[id], joins = (tail & heads[id]) != 0;
        *next = index;
        next += is_ordinary & (!joins | (index == 0));
        index += is_ordinary;
        tail = tails[id] ? tails[id] : tail;
    }
    *next++ = index;
    word_starts_.resize(next - word_starts_.data());
    split_overlong_words();
}

void TargetChooser::split_overlong_words() {
    const size_t words = word_starts_.size() - 1;
    int any = 0;
    for (size_t word = 0; word < words; ++word) any |= word_starts_[word + 1] - word_starts_[word] > longest_word;
    if (!any) return;
    for (size_t word = 0; word < words; ++word) {
        const int first = word_starts_[word], end = word_starts_[word + 1];
        if (end - first <= longest_word) continue;
        for (int piece = first + 1; piece < end; ++piece) word_starts_.push_back(piece);
    }
    std::inplace_merge(word_starts_.begin(), word_starts_.begin() + words + 1, word_starts_.end());
}

void TargetChooser::choose_tokens(Sequence& sequence, int budget) {
    for (int drawn = 0; drawn < budget; ++drawn) draw_next(ordinary_, drawn, sequence.slot);
    sequence.targets.assign(ordinary_.begin(), ordinary_.begin() + budget);
}

// ALBERT's n-grams: shortened to fit, and skipped on overlap. With runs of one word, it is BERT's whole-word masking.
void TargetChooser::choose_ngrams(Sequence& sequence, int budget) {
    const int words = word_starts_.size() - 1;
    count_up_to(candidates_, words);
    for (int drawn = 0; drawn < words && budget > 0; ++drawn) {
        const int word = draw_next(candidates_, drawn, sequence.slot), first = word_starts_[word];
        int end_word = draw_run_end(word, sequence.slot + drawn);
        while (word_starts_[end_word] - first > budget) --end_word;
        const auto is_taken = [&](int start) { return is_taken_[start]; };
        if (std::none_of(&word_starts_[word], &word_starts_[end_word], is_taken))
            budget = take(sequence, first, word_starts_[end_word], budget);
    }
    // At a high rate, skipping leaves gaps that the budget needs. Single words fill them.
    for (int drawn = 0; drawn < words && budget > 0; ++drawn) {
        const int first = word_starts_[candidates_[drawn]], end = word_starts_[candidates_[drawn] + 1];
        if (end - first <= budget) budget = take(sequence, first, end, budget);
    }
}

// SpanBERT's spans: begun at a random token's word, merged on overlap, and cut at the budget even inside a word.
void TargetChooser::choose_spans(Sequence& sequence, int budget) {
    count_up_to(candidates_, ordinary_.size());
    for (int drawn = 0; budget > 0; ++drawn) {
        const int anchor = draw_next(candidates_, drawn, sequence.slot);
        if (is_taken_[anchor]) continue;
        const int word = std::upper_bound(word_starts_.begin(), word_starts_.end(), anchor) - word_starts_.begin() - 1;
        budget = take(sequence, word_starts_[word], word_starts_[draw_run_end(word, sequence.slot + drawn)], budget);
    }
}

// XLNet's windows: a run of n tokens from a word's start, among n / rate others. Single tokens make up the budget.
void TargetChooser::choose_in_windows(Sequence& sequence, int budget) {
    const int count = ordinary_.size();
    auto word = word_starts_.begin();
    for (int64_t done = 0; budget > 0 && done < count;) {
        const int length = std::min(draw_run_length(sequence.slot + done), budget);
        const int64_t around = std::min<double>(length / rate_ + 1e-9, INT32_MAX);
        const int64_t before = picks_.below(~sequence.counter(done), around);  // differs from draw_next's counters
        while (*word < std::min<int64_t>(done + before, count)) ++word;
        if (*word + length > count) break;
        budget = take(sequence, *word, *word + length, budget);
        done = *word + length + around - before;
    }
    count_up_to(candidates_, count);
    for (int drawn = 0; budget > 0; ++drawn) {
        const int index = draw_next(candidates_, drawn, sequence.slot);
        budget = take(sequence, index, index + 1, budget);
    }
}

// One step of a Fisher-Yates shuffle.
int TargetChooser::draw_next(std::vector<int>& items, int drawn, int slot) const {
    std::swap(items[drawn], items[drawn + picks_.below(slot + drawn, items.size() - drawn)]);
    return items[drawn];
}

int TargetChooser::draw_run_length(int slot) const {
    const double draw = lengths_.uniform(slot);
    int length = 1;
    for (size_t i = 0; i + 1 < unit_.length_cdf.size(); ++i) length += draw >= unit_.length_cdf[i];
    return length;
}

int TargetChooser::draw_run_end(int first_word, int slot) const {
    return std::min<int>(first_word + draw_run_length(slot), word_starts_.size() - 1);
}

// Returns what is left of the budget.
int TargetChooser::take(Sequence& sequence, int first, int end, int budget) {
    for (int index = first; index < end && budget > 0; ++index) {
        if (std::exchange(is_taken_[index], true)) continue;
        sequence.targets.push_back(ordinary_[index]);
        --budget;
    }
    return budget;
}
