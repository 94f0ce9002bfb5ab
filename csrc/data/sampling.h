// Blending and shuffling: from a sample's number to a dataset and an index in it, with no stored table.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

struct SampleLocation {
    size_t source;
    uint64_t index;
    uint64_t epoch;  // the passes over that source that came before
};

// The cumulative sums of the weights, starting with 0.
std::vector<uint64_t> running_totals(const std::vector<uint64_t>& weights);

// Which objective of a mixture gets a sample. Each block of samples is divided by the weights, in a random order.
size_t assign_objective(uint64_t sample, const std::vector<uint64_t>& edges, uint64_t block, uint64_t seed);

class Sampler {
public:
    Sampler(const std::vector<uint64_t>& weights, std::vector<uint64_t> sample_counts, uint64_t seed);

    SampleLocation locate(uint64_t sample) const;

private:
    std::vector<uint64_t> edges_;
    std::vector<uint64_t> sample_counts_;
    uint64_t seed_;
};
