// From a sample's number to a source and a row of it, with no table and no replay.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

struct Place {
    size_t source;
    uint64_t row;
    uint64_t epoch;  // the passes over that source that came before
};

// From 0 to the sum of the weights.
std::vector<uint64_t> running_totals(const std::vector<uint64_t>& weights);

// Which weight takes a sample. Each block of samples is shared out by the weights, in a random order.
size_t deal(uint64_t sample, const std::vector<uint64_t>& edges, uint64_t block, uint64_t seed);

class Sampler {
public:
    Sampler(const std::vector<uint64_t>& weights, std::vector<uint64_t> row_counts, uint64_t seed);

    Place locate(uint64_t sample) const;

private:
    std::vector<uint64_t> edges_;
    std::vector<uint64_t> row_counts_;
    uint64_t seed_;
};
