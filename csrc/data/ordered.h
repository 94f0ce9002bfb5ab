// Laying out a sequence whose tokens each see their own stretch of it, and the same stretch in every layer.
#pragma once

#include <cstdint>
#include <vector>

#include "batch.h"
#include "context.h"
#include "sequence.h"

struct Token {
    int32_t id, position;
    int32_t limit;  // the keys that it sees
    int32_t label = Batch::no_label;
    bool is_key = true;
};

using Ids = std::vector<int32_t>;

// For one thread: it keeps its working memory from one sequence to the next.
class OrderedLayout {
public:
    OrderedLayout(const Context& context, Batch& batch) : context_(context), batch_(batch) {}

    // Limits must not fall. `first` sets the draws apart from those of an earlier layout of the same sequence.
    void add(const std::vector<Token>& tokens, const Sequence& sequence, int first = 0);

    // `source` is seen whole, and each token of `continuation` is predicted from it and from those before.
    // In a batch with target inputs, the decoder reads the continuation. Otherwise it follows the source.
    void add_continued(const Ids& source, const Ids& continuation, const Sequence& sequence, bool is_reversed = false);

private:
    void add_tokens(const std::vector<Token>& tokens, const Draws& token_key, uint64_t place);
    void add_decoder_inputs(const Ids& continuation, int32_t limit, const Draws& token_key, uint64_t place);

    const Context& context_;
    Batch& batch_;
    std::vector<Token> tokens_;
};
