// Masked language modelling: choose each sequence's targets, replace them, and append it to the batch.
#pragma once

#include "masked_layout.h"
#include "targets.h"

struct Masking {
    TargetUnit unit;
    double mask_share, random_share;

    void add(Batch& batch, const Context& context, const Samples& samples, double rate) const;
};
