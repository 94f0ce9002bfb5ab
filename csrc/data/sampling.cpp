#include "sampling.h"

#include <algorithm>
#include <iterator>
#include <numeric>
#include <utility>

#include "require.h"
#include "hash.h"

namespace {

struct Turn {
    size_t source;
    uint64_t count;  // of that source's earlier samples
};

// Halves the sources again and again, dealing samples to each half as evenly as its weight allows.
Turn whose_turn(uint64_t sample, const std::vector<uint64_t>& edges) {
    size_t low = 0, high = edges.size() - 1;
    while (high - low > 1) {
        const size_t middle = (low + high) / 2;
        const unsigned __int128 left = edges[middle] - edges[low], total = edges[high] - edges[low];
        const auto dealt_left = [&](uint64_t count) { return uint64_t((count * left + total / 2) / total); };
        const uint64_t before = dealt_left(sample);
        if (dealt_left(sample + 1) > before) {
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

size_t deal(uint64_t sample, const std::vector<uint64_t>& edges, uint64_t block, uint64_t seed) {
    require(block > 0, "the block must be positive");
    const uint64_t first = sample - sample % block;
    return whose_turn(first + shuffled(sample - first, block, Draws(seed, first, Purpose::mixture)), edges).source;
}

Sampler::Sampler(const std::vector<uint64_t>& weights, std::vector<uint64_t> row_counts, uint64_t seed)
    : edges_(running_totals(weights)), row_counts_(std::move(row_counts)), seed_(seed) {
    require(weights.size() == row_counts_.size(), "need one weight for each source");
    require(std::count(row_counts_.begin(), row_counts_.end(), 0) == 0, "every source needs rows");
}

Place Sampler::locate(uint64_t sample) const {
    const auto [source, count] = whose_turn(sample, edges_);
    const uint64_t size = row_counts_[source], epoch = count / size;
    return {source, shuffled(count % size, size, Draws(seed_, mix64(source) + epoch, Purpose::shuffle)), epoch};
}
