// Appending a masked sequence to a batch, with BPDec's hidden seeds, unmasking and mix. Its tokens are sorted by when
// they become visible, so that each layer's attention mask is one key limit.
#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "batch.h"
#include "context.h"
#include "sequence.h"

// Not thread-safe: it reuses its scratch memory from one sequence to the next.
class MaskedLayout {
public:
    MaskedLayout(const Context& run, Batch& batch)
        : visibility_(run.visibility), vocabulary_(run.vocabulary), seed_(run.seed), batch_(batch) {}

    void add(const Sequence& sequence);

private:
    enum Role : uint8_t { context, visible_target, hidden_target };
    using Hidden = std::pair<double, int>;  // the draw that reveals a token, and its position

    void find_hidden(const Sequence& sequence, const Draws& reveal);
    void sort_hidden();
    size_t add_tokens(const Sequence& sequence, const Draws& token_seed);
    void add_targets(const Sequence& sequence, size_t first_token, const Draws& mix);
    void add_pair(const Sequence& sequence, size_t first_token);

    const Visibility& visibility_;
    const Vocabulary& vocabulary_;
    const uint64_t seed_;
    Batch& batch_;

    std::vector<Role> roles_;
    std::vector<Hidden> hidden_, unsorted_;
    std::vector<int> bucket_starts_, indices_;
    std::vector<int32_t> seeds_;
};
