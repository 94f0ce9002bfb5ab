// Packing sentence pairs, [CLS] A [SEP] B [SEP], for NSP and SOP. docs/masking.md has the definitions.
#pragma once

#include <cstdint>
#include <vector>

#include "hash.h"
#include "packing.h"

enum class PairTask { none, nsp, sop };

struct PairFormat {
    bool single_sentences;
    PairTask task;
    double short_share;  // the share of documents whose pairs have a random target length
    int64_t max_pairs;   // in a sample
    uint64_t seed;
};

class PairReader {
public:
    PairReader(const DatasetView& dataset, const SampleFormat& format, const PairFormat& pairs);

    // The sample index: each sample's first sentence and its document, then the same two for the end.
    std::vector<int64_t> index() const;
    // Like SampleReader::read, and also writes `max_pairs` labels. If this dataset is a single document,
    // random second segments come from `partner`.
    void read(const SampleRange& sample, uint64_t mask_seed, const DatasetView& partner, int32_t* ids,
              int32_t* positions, int32_t* labels) const;

private:
    struct Cursor {
        int64_t sentence;
        DocumentIterator document;
    };
    struct Chunk {  // the sentences from which one pair is made
        int64_t first, end, document;
    };
    struct Segment {  // a range of a .bin file
        const DatasetView* dataset;
        int64_t first, end;
        int64_t size() const { return end - first; }
    };

    void next_sample(Cursor& cursor, std::vector<Chunk>& chunks) const;
    int64_t target_length(int64_t document, int64_t free_slots) const;
    int32_t split(const Chunk& chunk, const DatasetView& partner, const Draws& draws, uint64_t counter, Segment& a,
                  Segment& b) const;
    Segment from_another_document(int64_t excluded, const DatasetView& partner, int64_t min_tokens, const Draws& draws,
                                  uint64_t counter) const;
    void truncate(std::vector<Segment>& segments, const Draws& sides) const;
    Segment sentences(int64_t first, int64_t end) const {
        return {&dataset_, dataset_.start(first), dataset_.start(end)};
    }

    const DatasetView& dataset_;
    const SampleFormat& format_;
    const PairFormat& pairs_;
};
