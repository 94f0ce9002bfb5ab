// Cutting a dataset into rows, and reading them. A row is a range of the .bin file.
#pragma once

#include <cstdint>
#include <cstring>
#include <vector>

#include "require.h"

// The .idx format doesn't align its arrays.
template <class T>
struct Unaligned {
    const void* bytes;
    int64_t size;

    int64_t operator[](int64_t index) const {
        require(index >= 0 && index < size, "its index points outside itself");
        T value;
        std::memcpy(&value, static_cast<const char*>(bytes) + index * sizeof(T), sizeof(T));
        return value;
    }
};

struct Tokens {
    const void* data;
    int64_t size, width;
    bool is_signed;
};

struct Framing {
    int32_t cls, sep, pad;
    int64_t vocab_size;
    int64_t length;
    bool separate_documents;  // [CLS] a [SEP] [CLS] b [SEP] as two sequences, else [CLS] a [SEP] b [SEP] as one
};

struct Extent {
    int64_t offset, document, end;

    static Extent of(int64_t row, const Unaligned<int64_t>& index) {
        return {index[2 * row], index[2 * row + 1], index[2 * row + 2]};
    }
};

// Borrows the dataset's memory.
class RowReader {
public:
    RowReader(Tokens tokens, Unaligned<int32_t> lengths, Unaligned<int64_t> pointers, Unaligned<int64_t> boundaries,
              Framing framing);

    int64_t length() const { return framing_.length; }

    // Each row's offset and first document, and then a pair for the end. Only a sentence longer than a row is cut.
    std::vector<int64_t> index(int64_t first_document, int64_t end_document) const;

    // Starts bringing a row into the cache.
    void prefetch(const Extent& row) const;
    // Writes length() ids and positions. Position 0 opens a sequence, and -1 marks an unused slot.
    void read(const Extent& row, int32_t* ids, int32_t* positions) const;

private:
    int32_t* copy_text(int64_t offset, int64_t end, int32_t* ids, const int32_t* limit) const;
    int64_t document_start(int64_t document) const;

    Tokens tokens_;
    Unaligned<int32_t> lengths_;
    Unaligned<int64_t> pointers_, boundaries_;
    Framing framing_;
};
