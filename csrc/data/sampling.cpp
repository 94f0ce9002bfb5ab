#include "sampling.h"

#include <algorithm>
#include <iterator>
#include <numeric>
#include <utility>

#include "hash.h"
#include "require.h"

namespace {

struct Turn {
    size_t source;
    uint64_t count;  // of that source's earlier samples
};

// Bisects the sources, giving samples to each half as evenly as its weight allows.
Turn whose_turn(uint64_t sample, const std::vector<uint64_t>& edges) {
    size_t low = 0, high = edges.size() - 1;
    while (high - low > 1) {
        const size_t middle = (low + high) / 2;
        const unsigned __int128 left = edges[middle] - edges[low], total = edges[high] - edges[low];
        const auto given_to_left = [&](uint64_t count) { return uint64_t((count * left + total / 2) / total); };
        const uint64_t before = given_to_left(sample);
        if (given_to_left(sample + 1) > before) {
            high = middle;
            sample = before;
        } else {
            low = middle;
            sample -= before;
        }
    }
    return {low, sample};
}

}  // namespace

std::vector<uint64_t> running_totals(const std::vector<uint64_t>& weights) {
    require(!weights.empty() && std::count(weights.begin(), weights.end(), 0) == 0, "need positive weights");
    std::vector<uint64_t> edges{0};
    std::partial_sum(weights.begin(), weights.end(), std::back_inserter(edges));
    return edges;
}

size_t assign_objective(uint64_t sample, const std::vector<uint64_t>& edges, uint64_t block, uint64_t seed) {
    require(block > 0, "the block must be positive");
    const uint64_t first = sample - sample % block;
    return whose_turn(first + shuffled(sample - first, block, Draws(seed, first, Purpose::mixture)), edges).source;
}

Sampler::Sampler(const std::vector<uint64_t>& weights, std::vector<uint64_t> sample_counts, uint64_t seed)
    : edges_(running_totals(weights)), sample_counts_(std::move(sample_counts)), seed_(seed) {
    require(weights.size() == sample_counts_.size(), "need one weight for each source");
    require(std::count(sample_counts_.begin(), sample_counts_.end(), 0) == 0, "every source needs samples");
}

SampleLocation Sampler::locate(uint64_t sample) const {
    const auto [source, count] = whose_turn(sample, edges_);
    const uint64_t size = sample_counts_[source], epoch = count / size;
    return {source, shuffled(count % size, size, Draws(seed_, mix64(source) + epoch, Purpose::shuffle)), epoch};
}
