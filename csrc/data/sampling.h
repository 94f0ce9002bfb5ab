// Blending and shuffling: from a sample's number to a dataset and an index in it, with no stored table.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

struct SampleLocation {
    size_t source;
    uint64_t index;
    uint64_t epoch;  // the passes over that source that came before
    int64_t low, high;  // as in Slice
};

// The cumulative sums of the weights, starting with 0.
std::vector<uint64_t> running_totals(const std::vector<uint64_t>& weights);

// Which objective of a mixture gets a sample. Each block of samples is divided by the weights, in a random order.
size_t assign_objective(uint64_t sample, const std::vector<uint64_t>& edges, uint64_t block, uint64_t seed);

// How many of the first `samples` samples each source gives.
std::vector<uint64_t> turns_taken(uint64_t samples, const std::vector<uint64_t>& edges);

// Consecutive samples of a source's index. Text outside the token offsets [low, high) is cut off the first and last.
struct Slice {
    int64_t first, count, low, high;
};

// Samples that are shuffled together: usually a whole epoch. It repeats, one epoch later each time, until the next.
struct Shuffle {
    int64_t start;  // the count of the source's earlier samples
    uint64_t epoch;
    std::vector<Slice> slices;
};

struct SourceOrder {
    uint64_t id;  // seeds its shuffles
    std::vector<Shuffle> shuffles;
};

class Sampler {
public:
    Sampler(const std::vector<uint64_t>& weights, std::vector<SourceOrder> sources, uint64_t seed);

    SampleLocation locate(uint64_t sample) const;

private:
    std::vector<uint64_t> edges_;
    std::vector<SourceOrder> sources_;
    uint64_t seed_;
};
