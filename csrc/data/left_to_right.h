// Objectives that rewrite a sequence as a source and its continuation. docs/objectives.md has the definitions.
#pragma once

#include "ordered_layout.h"

struct Causal {
    bool forward, backward;

    void add(Batch& batch, const Context& context, const Samples& samples, double unused_rate) const;
};

struct Prefix {
    double suffix;  // the largest share that is predicted

    void add(Batch& batch, const Context& context, const Samples& samples, double unused_rate) const;
};

struct SpanCorruption {
    Ids sentinels;
    double mean_span;

    void add(Batch& batch, const Context& context, const Samples& samples, double rate) const;
};

struct CausalMasking {
    Ids sentinels;
    int32_t end_of_span;
    std::vector<double> span_count_cdf;  // the probability that at most 0, 1, ... spans are drawn

    void add(Batch& batch, const Context& context, const Samples& samples, double unused_rate) const;
};
