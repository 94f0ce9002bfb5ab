#include "split.h"

#include <algorithm>
#include <utility>

namespace {

using Node = DocumentIterator::Node;

std::pair<Node, Node> halves(const Node& node, const Draws& draws) {
    const uint64_t size = node.high - node.low, half = size / 2;
    const int64_t middle = node.low + half;
    const unsigned __int128 phase = draws.below(middle, size);
    const auto to_left = [&](unsigned __int128 ranks) { return static_cast<int64_t>((ranks * half + phase) / size); };
    const int64_t first = to_left(node.first), end = to_left(node.end);
    return {{node.low, middle, first, end}, {middle, node.high, node.first - first, node.end - end}};
}

int64_t with_rank(const Split& split, int64_t rank) {
    return *DocumentIterator({split.documents, rank, rank + 1, split.draws}, 0);
}

}  // namespace

int64_t Split::pick(const Draws& random, uint64_t counter) const {
    return with_rank(*this, first + random.below(counter, size()));
}

int64_t Split::pick_other(int64_t excluded, const Draws& random, uint64_t counter) const {
    const int64_t document = with_rank(*this, first + random.below(counter, size() - 1));
    if (!draws) return document + (document >= excluded);
    return document == excluded ? with_rank(*this, end - 1) : document;
}

DocumentIterator::DocumentIterator(const Split& split, int64_t from) : split_(split), document_(from), run_end_(from) {
    if (split.draws) {
        pending_[depth_++] = {0, split.documents, split.first, split.end};
        next_run();
    } else {
        document_ = std::max(from, split.first), run_end_ = split.end;
    }
}

// Finds the next node that is wholly in the part.
void DocumentIterator::next_run() {
    while (depth_ > 0) {
        const Node node = pending_[--depth_];
        if (node.first >= node.end || node.high <= document_) continue;
        if (node.end - node.first >= node.high - node.low) {
            document_ = std::max(document_, node.low), run_end_ = node.high;
            return;
        }
        const auto [left, right] = halves(node, *split_.draws);
        pending_[depth_++] = right;
        pending_[depth_++] = left;
    }
}
