#include "packing.h"

#include <algorithm>
#include <numeric>

SampleReader::SampleReader(const DatasetView& dataset, const SampleFormat& format)
    : dataset_(dataset), format_(format) {
    require(format.usable > 2 && format.usable <= format.length, "a sample is too short for [CLS], [SEP] and a token");
}

std::vector<int64_t> SampleReader::index() const {
    dataset_.check();
    std::vector<int64_t> starts;
    const int64_t frame = 1 + format_.has_cls();  // the special tokens around a sequence
    int64_t offset = 0, free_slots = 0;
    for (DocumentIterator next(dataset_.split, 0); next; ++next) {
        const int64_t document = *next;
        offset = dataset_.document_start(document);
        if (dataset_.document_start(document + 1) > offset)
            free_slots -= format_.reserved_per_document + (format_.separate_documents ? frame : 1);
        for (int64_t s = dataset_.boundaries[document]; s < dataset_.boundaries[document + 1]; ++s) {
            int64_t left = dataset_.lengths[s];
            if (left <= format_.usable - frame && left > std::max<int64_t>(free_slots, 0)) free_slots = 0;
            while (left > 0) {
                if (free_slots <= 0) {
                    starts.insert(starts.end(), {offset, document});
                    free_slots = format_.usable - frame;
                }
                const int64_t taken = std::min(left, free_slots);
                left -= taken, free_slots -= taken, offset += taken;
            }
        }
    }
    starts.insert(starts.end(), {offset, dataset_.split.documents});
    return starts;
}

void SampleReader::prefetch(const SampleRange& sample) const {
    const Tokens& tokens = dataset_.tokens;
    if (sample.offset < 0 || sample.end > tokens.size) return;
    const int64_t end = std::min(sample.end, sample.offset + format_.length);
    for (int64_t byte = sample.offset * tokens.width; byte < end * tokens.width; byte += 64)
        __builtin_prefetch(static_cast<const char*>(tokens.data) + byte);
}

void SampleReader::read(const SampleRange& sample, int32_t* ids, int32_t* positions) const {
    auto [offset, first_document, end] = sample;
    require(0 <= offset && offset <= end && end <= dataset_.tokens.size, "a sample lies outside it");
    int64_t used = 0;
    for (DocumentIterator document(dataset_.split, first_document); document && offset < end; ++document) {
        offset = std::clamp(dataset_.document_start(*document), offset, end);
        const int64_t stop = std::clamp(dataset_.document_start(*document + 1), offset, end);
        const bool opens_sequence = used == 0 || format_.separate_documents;
        const bool adds_cls = opens_sequence && format_.has_cls();
        int32_t* first = ids + std::min(used + adds_cls, format_.length);
        int32_t* after = dataset_.copy(offset, stop, format_, first, ids + format_.length - 1);
        offset = stop;
        if (after == first) continue;
        if (adds_cls) ids[used] = format_.cls;
        *after++ = format_.sep;
        std::iota(positions + used, positions + (after - ids), static_cast<int32_t>(opens_sequence ? 0 : used));
        used = after - ids;
    }
    std::fill(ids + used, ids + format_.length, format_.pad);
    std::fill(positions + used, positions + format_.length, -1);
}
