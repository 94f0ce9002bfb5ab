// The documents of one part of `data.split`, found with no stored table. Any change here also changes resumed runs.
#pragma once

#include <cstdint>
#include <optional>

#include "hash.h"

// The documents whose rank is in [first, end). Without `draws`, a document's rank is its number. With them, the
// documents are halved again and again, and the halves take ranks in turn from a random phase. So any range of
// ranks is spread evenly, and each document is as likely as any other to be in it, even if the corpus is periodic.
struct Split {
    int64_t documents, first, end;
    std::optional<Draws> draws;

    int64_t size() const { return end - first; }
    // A random document of this part.
    int64_t pick(const Draws& random, uint64_t counter) const;
    // A random document other than `excluded`. The part must have at least two.
    int64_t pick_other(int64_t excluded, const Draws& random, uint64_t counter) const;
};

// Visits a part's documents in stored order.
class DocumentIterator {
public:
    DocumentIterator(const Split& split, int64_t from);

    explicit operator bool() const { return document_ < run_end_; }
    int64_t operator*() const { return document_; }
    void operator++() {
        if (++document_ == run_end_) next_run();
    }

    // The documents [low, high), of which the part has those whose rank among them is in [first, end).
    struct Node {
        int64_t low, high, first, end;
    };

private:
    void next_run();

    const Split& split_;
    int64_t document_, run_end_;
    Node pending_[64];
    int depth_ = 0;
};
