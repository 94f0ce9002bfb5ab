// Appending a sequence in which each token has its own key limit, the same in every layer, as in a causal LM.
#pragma once

#include <cstdint>
#include <vector>

#include "batch.h"
#include "context.h"
#include "sequence.h"

struct Token {
    int32_t id, position;
    int32_t key_limit;  // the token attends to the first so many keys
    int32_t label = Batch::no_label;
    bool is_key = true;
};

using Ids = std::vector<int32_t>;

// Not thread-safe: it reuses its scratch memory from one sequence to the next.
class OrderedLayout {
public:
    OrderedLayout(const Context& context, Batch& batch) : context_(context), batch_(batch) {}

    // Key limits must not decrease. If a sequence is added twice, another `first` gives it other random draws.
    void add(const std::vector<Token>& tokens, const Sequence& sequence, int first = 0);

    // `source` is read in both directions, and each token of `continuation` is predicted from it and from those before.
    // In a batch with target inputs, the decoder reads the continuation. Otherwise it follows the source.
    void add_continued(const Ids& source, const Ids& continuation, const Sequence& sequence, bool is_reversed = false);

private:
    void add_tokens(const std::vector<Token>& tokens, const Draws& token_seed, uint64_t counter);
    void add_decoder_inputs(const Ids& continuation, int32_t key_limit, const Draws& token_seed, uint64_t counter);

    const Context& context_;
    Batch& batch_;
    std::vector<Token> tokens_;
};
