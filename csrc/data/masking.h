// Masked language modelling: choose each sequence's targets, replace them, and lay it out.
#pragma once

#include <cstdint>

#include "batch.h"
#include "layout.h"
#include "targets.h"
#include "vocabulary.h"

// Explained in megabpdec/data/rows.py.
struct Rows {
    const int32_t *ids, *positions;
    const int64_t* samples;
    int64_t count, length;
};

struct Masker {
    Vocabulary vocabulary;
    Choice choice;
    double mask_share, random_share;
    Visibility visibility;
    uint64_t seed;

    // A row's key draws its targets and their replacements. Its sample's number draws everything else.
    Batch mask(const Rows& rows, const int64_t* keys, double rate, const Capacity& capacity) const;
};
