#include "sampling.h"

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

Sampler::Sampler(const std::vector<uint64_t>& weights, std::vector<uint64_t> row_counts, uint64_t seed)
    : row_counts_(std::move(row_counts)), seed_(seed) {
    require(!weights.empty() && weights.size() == row_counts_.size(), "need one weight for each source");
    for (size_t source = 0; source < weights.size(); ++source) {
        require(weights[source] > 0 && row_counts_[source] > 0, "every source needs a weight and rows");
        edges_.push_back(edges_.back() + weights[source]);
    }
}

Place Sampler::locate(uint64_t sample) const {
    const auto [source, count] = whose_turn(sample, edges_);
    const uint64_t size = row_counts_[source], epoch = count / size;
    return {source, shuffled(count % size, size, Draws(seed_, mix64(source) + epoch, Purpose::shuffle)), epoch};
}
