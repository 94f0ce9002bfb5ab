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

// How many of `count` samples of the sources [low, high) go to those before `middle`.
uint64_t given_to_left(uint64_t count, const std::vector<uint64_t>& edges, size_t low, size_t middle, size_t high) {
    const unsigned __int128 left = edges[middle] - edges[low], total = edges[high] - edges[low];
    return (count * left + total / 2) / total;
}

// Bisects the sources, giving samples to each half as evenly as its weight allows.
Turn whose_turn(uint64_t sample, const std::vector<uint64_t>& edges) {
    size_t low = 0, high = edges.size() - 1;
    while (high - low > 1) {
        const size_t middle = (low + high) / 2;
        const uint64_t before = given_to_left(sample, edges, low, middle, high);
        if (given_to_left(sample + 1, edges, low, middle, high) > before) {
            high = middle;
            sample = before;
        } else {
            low = middle;
            sample -= before;
        }
    }
    return {low, sample};
}

void append_turns(uint64_t samples, const std::vector<uint64_t>& edges, size_t low, size_t high,
                  std::vector<uint64_t>& counts) {
    if (high - low == 1) return counts.push_back(samples);
    const size_t middle = (low + high) / 2;
    const uint64_t left = given_to_left(samples, edges, low, middle, high);
    append_turns(left, edges, low, middle, counts);
    append_turns(samples - left, edges, middle, high, counts);
}

int64_t size_of(const Shuffle& shuffle) {
    int64_t size = 0;
    for (const Slice& slice : shuffle.slices) size += slice.count;
    return size;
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

std::vector<uint64_t> turns_taken(uint64_t samples, const std::vector<uint64_t>& edges) {
    std::vector<uint64_t> counts;
    append_turns(samples, edges, 0, edges.size() - 1, counts);
    return counts;
}

Sampler::Sampler(const std::vector<uint64_t>& weights, std::vector<SourceOrder> sources, uint64_t seed)
    : edges_(running_totals(weights)), sources_(std::move(sources)), seed_(seed) {
    require(weights.size() == sources_.size(), "need one weight for each source");
    for (const SourceOrder& source : sources_)
        for (const Shuffle& shuffle : source.shuffles) require(size_of(shuffle) > 0, "every shuffle needs samples");
}

SampleLocation Sampler::locate(uint64_t sample) const {
    const Turn turn = whose_turn(sample, edges_);
    const SourceOrder& source = sources_[turn.source];
    const int64_t count = turn.count;
    const auto shuffle = std::find_if(source.shuffles.rbegin(), source.shuffles.rend(),
                                      [&](const Shuffle& each) { return each.start <= count; });
    require(shuffle != source.shuffles.rend(), "a sample precedes the start of the order");
    const uint64_t size = size_of(*shuffle), since = count - shuffle->start, epoch = shuffle->epoch + since / size;
    int64_t index = shuffled(since % size, size, Draws(seed_, mix64(source.id) + epoch, Purpose::shuffle));
    auto slice = shuffle->slices.begin();
    for (; index >= slice->count; ++slice) index -= slice->count;
    return {turn.source, static_cast<uint64_t>(slice->first + index), epoch, slice->low, slice->high};
}
