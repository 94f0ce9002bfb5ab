// Choosing a sequence's targets: single tokens, or runs of whole words. docs/masking.md has the definitions.
#pragma once

#include <cstdint>
#include <vector>

#include "hash.h"
#include "sequence.h"
#include "vocabulary.h"

enum class Unit { token, word, ngram, span, window };

struct Choice {
    Unit unit;
    std::vector<double> at_most;  // the chance that a run is drawn with at most 1, 2, ... words, or tokens in a window
};

// For one thread: it keeps its working memory from one sequence to the next.
class TargetChooser {
public:
    TargetChooser(const Choice& choice, const Vocabulary& vocabulary, double rate, uint64_t seed);

    // For each sequence of a row in turn. Over a row, at most floor(rate * ordinary tokens) + 1 are chosen.
    void choose(Sequence& sequence);

private:
    void start_row(uint64_t key);
    void find_ordinary_tokens(const Sequence& sequence);
    void find_words(const Sequence& sequence);
    void split_overlong_words();

    void choose_tokens(Sequence& sequence, int budget);
    void choose_ngrams(Sequence& sequence, int budget);
    void choose_spans(Sequence& sequence, int budget);
    void choose_in_windows(Sequence& sequence, int budget);

    int draw_next(std::vector<int>& items, int drawn, int slot) const;
    int draw_run_length(int slot) const;
    int draw_run_end(int first_word, int slot) const;
    int take(Sequence& sequence, int first, int end, int budget);

    const Choice& choice_;
    const Vocabulary& vocabulary_;
    const double rate_;
    const uint64_t seed_;
    Draws picks_{0, 0, Purpose::choice}, lengths_{0, 0, Purpose::span_length};
    double owed_ = 0;

    std::vector<int> ordinary_;     // positions of the tokens that may be targets; the rest count in this list
    std::vector<int> word_starts_;  // and then the end of the last word
    std::vector<int> candidates_;
    std::vector<uint8_t> is_taken_;
};
