// Choosing a sequence's targets: single tokens, or runs of whole words. docs/masking.md has the definitions.
#pragma once

#include <cstdint>
#include <vector>

#include "hash.h"
#include "sequence.h"
#include "vocabulary.h"

enum class Unit { token, word, ngram, span, window };

struct TargetUnit {
    Unit kind;
    // The probability that a run of targets has at most 1, 2, ... words, or tokens if the unit is a window.
    std::vector<double> length_cdf;
};

// Not thread-safe: it reuses its scratch memory from one sequence to the next.
class TargetChooser {
public:
    TargetChooser(const TargetUnit& unit, const Vocabulary& vocabulary, double rate, uint64_t seed);

    // Call it on each sequence of a sample in order. A sample gets at most floor(rate * ordinary tokens) + 1.
    void choose(Sequence& sequence);

private:
    void start_sample(uint64_t mask_seed);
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

    const TargetUnit& unit_;
    const Vocabulary& vocabulary_;
    const double rate_;
    const uint64_t seed_;
    Draws picks_{0, 0, Purpose::choice}, lengths_{0, 0, Purpose::span_length};
    double unspent_ = 0;  // targets that the sample's earlier sequences could have had, fractions included

    std::vector<int> ordinary_;     // positions of the tokens that may be targets; other lists hold indices into it
    std::vector<int> word_starts_;  // followed by the end of the last word
    std::vector<int> candidates_;
    std::vector<uint8_t> is_taken_;
};
