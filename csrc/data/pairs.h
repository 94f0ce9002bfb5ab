// Rows of sentence pairs, [CLS] A [SEP] B [SEP], as many to a row as fit. docs/masking.md has the definitions.
#pragma once

#include <cstdint>
#include <vector>

#include "hash.h"
#include "rows.h"

enum class PairTask { none, nsp, sop };

struct Pairing {
    bool single_sentences;
    PairTask task;
    double short_share;  // of the documents, whose pairs aim at a random length
    int64_t most;        // in a row
    uint64_t seed;
};

class PairReader {
public:
    PairReader(const Text& text, const Framing& framing, const Pairing& pairing);

    // Each row's first sentence and its document, and then a pair for the end.
    std::vector<int64_t> index() const;
    // As RowReader's, and `most` labels. `key` draws the pairs. If the text is one document, `partner` has the others.
    void read(const Extent& row, uint64_t key, const Text& partner, int32_t* ids, int32_t* positions,
              int32_t* labels) const;

private:
    struct Cursor {
        int64_t sentence;
        DocumentIterator document;
    };
    struct Chunk {  // the sentences from which one pair is made
        int64_t first, end, document;
    };
    struct Segment {  // a range of a .bin file
        const Text* text;
        int64_t first, end;
        int64_t size() const { return end - first; }
    };

    void next_row(Cursor& cursor, std::vector<Chunk>& chunks) const;
    int64_t aim(int64_t document, int64_t room) const;
    int32_t split(const Chunk& chunk, const Text& partner, const Draws& draws, uint64_t place, Segment& a,
                  Segment& b) const;
    Segment from_another_document(int64_t own, const Text& partner, int64_t least, const Draws& draws,
                                  uint64_t place) const;
    void shorten(std::vector<Segment>& segments, const Draws& sides) const;
    Segment sentences(int64_t first, int64_t end) const { return {&text_, text_.start(first), text_.start(end)}; }

    const Text& text_;
    const Framing& framing_;
    const Pairing& pairing_;
};
