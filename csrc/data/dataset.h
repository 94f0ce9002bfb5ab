// A view of one split of a memory-mapped .bin/.idx dataset.
#pragma once

#include <cstdint>
#include <cstring>

#include "require.h"
#include "split.h"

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

struct SampleFormat {
    int32_t cls, sep, pad;  // `cls` is negative if nothing opens a sequence, as in T5
    int64_t vocab_size;
    int64_t length;
    int64_t usable;  // the slots that may be filled
    int64_t reserved_per_document;  // slots that each document after the first leaves empty
    bool separate_documents;  // [CLS] a [SEP] [CLS] b [SEP] as two sequences, else [CLS] a [SEP] b [SEP] as one

    bool has_cls() const { return cls >= 0; }
};

struct DatasetView {
    Tokens tokens;
    Unaligned<int32_t> lengths;
    Unaligned<int64_t> pointers, boundaries;
    Split split;

    int64_t start(int64_t sentence) const {
        return sentence == pointers.size ? tokens.size : pointers[sentence] / tokens.width;
    }
    int64_t document_start(int64_t document) const { return start(boundaries[document]); }

    // Refuses an index whose documents and sentences aren't back to back.
    void check() const;
    // Copies ids, dropping any [CLS], [SEP] or [PAD] that other tools stored. Returns the end, at most `limit`.
    int32_t* copy(int64_t offset, int64_t end, const SampleFormat& format, int32_t* ids, const int32_t* limit) const;
};
