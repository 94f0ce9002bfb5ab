#include "text.h"

#include <algorithm>

namespace {

template <class T>
int32_t* copy_ids(const void* data, int64_t offset, int64_t end, Framing framing, int32_t* ids, const int32_t* limit) {
    const T *first = static_cast<const T*>(data) + offset, *last = first + (end - offset);
    const auto is_framing = [&](int32_t id) { return (id == framing.cls) | (id == framing.sep) | (id == framing.pad); };
    // One pass with no branch, which the compiler vectorises.
    T lowest = 0, highest = 0;
    int32_t framing_ids = 0;
    for (const T* id = first; id < last; ++id) {
        lowest = std::min(lowest, *id), highest = std::max(highest, *id);
        framing_ids += is_framing(*id);
    }
    require(lowest == 0 && highest < framing.vocab_size, "it holds an id outside the tokenizer's vocabulary");
    const int64_t count = last - first - framing_ids;
    if (count == 0) return ids;
    require(count <= limit - ids, "a row doesn't match its index");
    return framing_ids ? std::remove_copy_if(first, last, ids, is_framing) : std::copy(first, last, ids);
}

}  // namespace

void Text::check() const {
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

int32_t* Text::copy(int64_t offset, int64_t end, const Framing& framing, int32_t* ids, const int32_t* limit) const {
    require(0 <= offset && offset <= end && end <= tokens.size, "a row lies outside it");
    const auto as = [&](auto id) { return copy_ids<decltype(id)>(tokens.data, offset, end, framing, ids, limit); };
    switch (tokens.width) {
        case 1: return tokens.is_signed ? as(int8_t{}) : as(uint8_t{});
        case 2: return tokens.is_signed ? as(int16_t{}) : as(uint16_t{});
        case 4: return as(int32_t{});
        default: return as(int64_t{});
    }
}
