#include "permutation.h"

#include <utility>

void Permutation::add(Batch& batch, const Context& context, const Samples& samples, double rate) const {
    require(batch.has.key_indices, "the query stream needs a batch with key indices");
    const Vocabulary& vocabulary = context.vocabulary;
    TargetChooser chooser(unit, vocabulary, rate, context.seed);
    OrderedLayout layout(context, batch);
    std::vector<Token> tokens;
    std::vector<uint8_t> is_target;
    std::vector<int> permuted;
    for_each_sequence(samples, vocabulary, batch, [&](Sequence& sequence) {
        chooser.choose(sequence);
        is_target.assign(sequence.length, false);
        for (const int position : sequence.targets) is_target[position] = true;

        tokens.clear(), permuted.clear();
        for (int position = 0; position < sequence.length; ++position) {
            const int32_t id = sequence.ids[position];
            if (is_target[position] || id == vocabulary.cls_id || id == vocabulary.sep_id)
                permuted.push_back(position);
            else
                tokens.push_back({id, position, 0});
        }
        int32_t seen = tokens.size();
        for (Token& token : tokens) token.key_limit = seen;

        const Draws order(context.seed, sequence.mask_seed, Purpose::order);
        for (size_t i = 0; i < permuted.size(); ++i) {
            std::swap(permuted[i], permuted[i + order.below(sequence.slot + i, permuted.size() - i)]);
            const int32_t position = permuted[i], id = sequence.ids[position];
            if (is_target[position]) tokens.push_back({vocabulary.mask_id, position, seen, id, false});
            tokens.push_back({id, position, ++seen});
        }
        layout.add(tokens, sequence);
    });
}
