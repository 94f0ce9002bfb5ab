// XLNet's permutation LM. Its query stream is a mask token for each target, which is a query but not a key.
#pragma once

#include "ordered_layout.h"
#include "targets.h"

struct Permutation {
    TargetUnit unit;

    void add(Batch& batch, const Context& context, const Samples& samples, double rate) const;
};
