#include "dataset.h"

#include <algorithm>

namespace {

template <class T>
int32_t* copy_ids(const void* data, int64_t offset, int64_t end, SampleFormat format, int32_t* ids,
                  const int32_t* limit) {
    const T *first = static_cast<const T*>(data) + offset, *last = first + (end - offset);
    const auto is_special = [&](int32_t id) { return (id == format.cls) | (id == format.sep) | (id == format.pad); };
    // One pass with no branch, which the compiler vectorises.
    T lowest = 0, highest = 0;
    int32_t special_ids = 0;
    for (const T* id = first; id < last; ++id) {
        lowest = std::min(lowest, *id), highest = std::max(highest, *id);
        special_ids += is_special(*id);
    }
    require(lowest == 0 && highest < format.vocab_size, "it holds an id outside the tokenizer's vocabulary");
    const int64_t count = last - first - special_ids;
    if (count == 0) return ids;
    require(count <= limit - ids, "a sample doesn't match its index");
    return special_ids ? std::remove_copy_if(first, last, ids, is_special) : std::copy(first, last, ids);
}

}  // namespace

void DatasetView::check() const {
    for (DocumentIterator document(split, 0); document; ++document) {
        const int64_t first = boundaries[*document], end = boundaries[*document + 1];
        require(first <= end, "its documents are out of order");
        int64_t offset = start(first);
        for (int64_t s = first; s < end; offset += lengths[s++])
            require(lengths[s] >= 0 && pointers[s] == offset * tokens.width && offset + lengths[s] <= tokens.size,
                    "its sequences are not back to back");
        require(offset == start(end), "its sequences are not back to back");
    }
}

int32_t* DatasetView::copy(int64_t offset, int64_t end, const SampleFormat& format, int32_t* ids,
                           const int32_t* limit) const {
    require(0 <= offset && offset <= end && end <= tokens.size, "a sample lies outside it");
    const auto as = [&](auto id) { return copy_ids<decltype(id)>(tokens.data, offset, end, format, ids, limit); };
    switch (tokens.width) {
        case 1: return tokens.is_signed ? as(int8_t{}) : as(uint8_t{});
        case 2: return tokens.is_signed ? as(int16_t{}) : as(uint16_t{});
        case 4: return as(int32_t{});
        default: return as(int64_t{});
    }
}
