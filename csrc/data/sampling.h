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

class Sampler {
public:
    Sampler(const std::vector<uint64_t>& weights, std::vector<uint64_t> row_counts, uint64_t seed);

    Place locate(uint64_t sample) const;

private:
    std::vector<uint64_t> edges_{0};  // the running totals of the weights
    std::vector<uint64_t> row_counts_;
    uint64_t seed_;
};
