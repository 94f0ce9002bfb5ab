// Objectives that rewrite a sequence as a source and its continuation. docs/objectives.md has the definitions.
#pragma once

#include "ordered.h"

struct Causal {
    bool forward, backward;

    void add(Batch& batch, const Context& context, const Rows& rows) const;
};

struct Prefix {
    double suffix;  // the largest share that is predicted

    void add(Batch& batch, const Context& context, const Rows& rows) const;
};

struct SpanCorruption {
    Ids sentinels;
    double mean_span;

    void add(Batch& batch, const Context& context, const Rows& rows, double rate) const;
};

struct CausalMasking {
    Ids sentinels;
    int32_t end_of_span;
    std::vector<double> at_most;  // the chance that at most 0, 1, ... spans are drawn

    void add(Batch& batch, const Context& context, const Rows& rows) const;
};
