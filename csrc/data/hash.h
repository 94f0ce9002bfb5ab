// Counter-based random numbers: each is a hash of (seed, sample, purpose, counter), so there is no RNG state to save.
// Changing anything here changes every run, resumed ones too.
#pragma once

#include <cstdint>

enum class Purpose : uint64_t {
    shuffle = 1, count, choice, replacement, random_id, reveal, mix, token_seed, site_seed, span_length,
    order, pair, shortening, mixture, split  // add at the end
};

// SplitMix64's finaliser. Its last step leaves the top 31 bits as they are, so a caller of only those can skip it.
inline uint64_t mix64_top(uint64_t x) {
    x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9ULL;
    return (x ^ (x >> 27)) * 0x94d049bb133111ebULL;
}

inline uint64_t mix64(uint64_t x) {
    x = mix64_top(x);
    return x ^ (x >> 31);
}

// One stream of random numbers, any of which can be read by its counter.
class Draws {
public:
    Draws(uint64_t seed, uint64_t sample, Purpose purpose)
        : base_(step(step(step(0, seed), sample), static_cast<uint64_t>(purpose))) {}

    uint64_t bits(uint64_t counter) const { return step(base_, counter); }
    double uniform(uint64_t counter) const { return static_cast<double>(bits(counter) >> 11) * 0x1p-53; }
    uint64_t below(uint64_t counter, uint64_t bound) const {
        return static_cast<uint64_t>((static_cast<unsigned __int128>(bits(counter)) * bound) >> 64);
    }
    // Dropout multiplies two seeds, and a product of odd numbers loses no bits.
    int32_t dropout_seed(uint64_t counter) const { return odd_seed(at(base_, counter)); }
    void dropout_seeds(uint64_t first_counter, int64_t count, int32_t* seeds) const {
        uint64_t state = at(base_, first_counter);
        for (int64_t i = 0; i < count; ++i, state = at(state, 0)) seeds[i] = odd_seed(state);
    }

private:
    static uint64_t at(uint64_t state, uint64_t value) { return state + (value + 1) * 0x9e3779b97f4a7c15ULL; }
    static uint64_t step(uint64_t state, uint64_t value) { return mix64(at(state, value)); }
    static int32_t odd_seed(uint64_t state) { return static_cast<int32_t>(mix64_top(state) >> 32 | 1); }
    uint64_t base_;
};

// Where `index` goes in a random order of [0, size), in O(1): a Feistel network, applied until it lands inside.
inline uint64_t shuffled(uint64_t index, uint64_t size, const Draws& draws) {
    int half = 1;
    while ((1ULL << (2 * half)) < size) ++half;
    const uint64_t mask = (1ULL << half) - 1;
    do {
        uint64_t left = index >> half, right = index & mask;
        for (uint64_t round = 0; round < 8; ++round) {
            const uint64_t mixed = left ^ (draws.bits(right << 3 | round) & mask);
            left = right;
            right = mixed;
        }
        index = left << half | right;
    } while (index >= size);
    return index;
}
