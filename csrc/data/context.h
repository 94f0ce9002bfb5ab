// The settings that all of a run's objectives share.
#pragma once

#include <cstdint>
#include <vector>

#include "hash.h"
#include "vocabulary.h"

enum class Hide { targets, mask, none };
enum class MixBy { token, sequence, blend };

// BPDec's settings: which keys are hidden, how decoder layers unmask them, and which output the head reads.
struct Visibility {
    Hide hide;
    std::vector<double> unmask;  // one share for each decoder layer
    double mix;
    MixBy mix_by;

    // The decoder's weight for the target at `offset` in a sequence whose draws start at `first`.
    double decoder_weight(const Draws& draws, uint64_t first, int offset) const {
        const int from_decoder = draws.uniform(first + (mix_by == MixBy::token) * offset) < mix;
        return mix_by == MixBy::blend ? mix : from_decoder;
    }
};

struct Context {
    Vocabulary vocabulary;
    Visibility visibility;
    uint64_t seed;
};
