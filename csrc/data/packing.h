// Packing running text into samples. A sample is a range of the .bin file, less the documents of other splits.
#pragma once

#include <cstdint>
#include <vector>

#include "dataset.h"

struct SampleRange {
    int64_t offset, document, end;

    static SampleRange of(int64_t sample, const Unaligned<int64_t>& index) {
        return {index[2 * sample], index[2 * sample + 1], index[2 * sample + 2]};
    }
};

class SampleReader {
public:
    SampleReader(const DatasetView& dataset, const SampleFormat& format);

    // The sample index: each sample's token offset and first document, then the same two for the end.
    // A sentence is cut only if it is longer than a sample.
    std::vector<int64_t> index() const;

    // Starts bringing a sample into the cache.
    void prefetch(const SampleRange& sample) const;
    // Writes `length` ids and positions. Position 0 starts a sequence, and -1 marks padding.
    void read(const SampleRange& sample, int32_t* ids, int32_t* positions) const;

private:
    const DatasetView& dataset_;
    const SampleFormat& format_;
};
