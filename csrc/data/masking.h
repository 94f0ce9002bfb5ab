// Masked language modelling: choose each sequence's targets, replace them, and lay it out.
#pragma once

#include "layout.h"
#include "targets.h"

struct Masking {
    Choice choice;
    double mask_share, random_share;

    void add(Batch& batch, const Context& context, const Rows& rows, double rate) const;
};
