// Rows of running text. A row is a range of the .bin file, without the documents of a split's other parts.
#pragma once

#include <cstdint>
#include <vector>

#include "text.h"

struct Extent {
    int64_t offset, document, end;

    static Extent of(int64_t row, const Unaligned<int64_t>& index) {
        return {index[2 * row], index[2 * row + 1], index[2 * row + 2]};
    }
};

class RowReader {
public:
    RowReader(const Text& text, const Framing& framing);

    // Each row's offset and first document, and then a pair for the end. Only a sentence longer than a row is cut.
    std::vector<int64_t> index() const;

    // Starts bringing a row into the cache.
    void prefetch(const Extent& row) const;
    // Writes a row's length of ids and positions. Position 0 opens a sequence, and -1 marks an unused slot.
    void read(const Extent& row, int32_t* ids, int32_t* positions) const;

private:
    const Text& text_;
    const Framing& framing_;
};
