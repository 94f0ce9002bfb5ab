// XLNet's permutation LM. Its query stream is a mask token for each target, which is nobody's key.
#pragma once

#include "ordered.h"
#include "targets.h"

struct Permutation {
    Choice choice;

    void add(Batch& batch, const Context& context, const Rows& rows, double rate) const;
};
