#include "rows.h"

#include <algorithm>
#include <numeric>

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
    // Other tools store their own framing, which ours replaces.
    return framing_ids ? std::remove_copy_if(first, last, ids, is_framing) : std::copy(first, last, ids);
}

}  // namespace

RowReader::RowReader(Tokens tokens, Unaligned<int32_t> lengths, Unaligned<int64_t> pointers,
                     Unaligned<int64_t> boundaries, Framing framing)
    : tokens_(tokens), lengths_(lengths), pointers_(pointers), boundaries_(boundaries), framing_(framing) {
    require(framing.length > 2, "a row needs room for [CLS], [SEP] and a token");
}

std::vector<int64_t> RowReader::index(int64_t first_document, int64_t end_document) const {
    std::vector<int64_t> starts;
    int64_t offset = document_start(first_document), room = 0;
    for (int64_t document = first_document; document < end_document; ++document) {
        require(boundaries_[document] <= boundaries_[document + 1], "its documents are out of order");
        if (document_start(document + 1) > document_start(document)) room -= framing_.separate_documents ? 2 : 1;
        for (int64_t s = boundaries_[document]; s < boundaries_[document + 1]; ++s) {
            int64_t left = lengths_[s];
            require(left >= 0 && pointers_[s] == offset * tokens_.width && offset + left <= tokens_.size,
                  "its sequences are not back to back");
            if (left <= framing_.length - 2 && left > std::max<int64_t>(room, 0)) room = 0;
            while (left > 0) {
                if (room <= 0) {
                    starts.insert(starts.end(), {offset, document});
                    room = framing_.length - 2;
                }
                const int64_t taken = std::min(left, room);
                left -= taken, room -= taken, offset += taken;
            }
        }
    }
    starts.insert(starts.end(), {offset, end_document});
    return starts;
}

void RowReader::prefetch(const Extent& row) const {
    if (row.offset < 0 || row.end > tokens_.size) return;
    for (int64_t byte = row.offset * tokens_.width; byte < row.end * tokens_.width; byte += 64)
        __builtin_prefetch(static_cast<const char*>(tokens_.data) + byte);
}

void RowReader::read(const Extent& row, int32_t* ids, int32_t* positions) const {
    auto [offset, document, end] = row;
    require(0 <= offset && offset <= end && end <= tokens_.size, "a row lies outside it");
    int64_t used = 0;
    for (; offset < end; ++document) {
        const int64_t stop = std::clamp(document_start(document + 1), offset, end);
        const bool opens_sequence = used == 0 || framing_.separate_documents;
        int32_t* text = ids + std::min(used + opens_sequence, framing_.length);
        int32_t* after = copy_text(offset, stop, text, ids + framing_.length - 1);
        offset = stop;
        if (after == text) continue;
        if (opens_sequence) ids[used] = framing_.cls;
        *after++ = framing_.sep;
        std::iota(positions + used, positions + (after - ids), static_cast<int32_t>(opens_sequence ? 0 : used));
        used = after - ids;
    }
    std::fill(ids + used, ids + framing_.length, framing_.pad);
    std::fill(positions + used, positions + framing_.length, -1);
}

int32_t* RowReader::copy_text(int64_t offset, int64_t end, int32_t* ids, const int32_t* limit) const {
    const auto copy = [&](auto id) { return copy_ids<decltype(id)>(tokens_.data, offset, end, framing_, ids, limit); };
    switch (tokens_.width) {
        case 1: return tokens_.is_signed ? copy(int8_t{}) : copy(uint8_t{});
        case 2: return tokens_.is_signed ? copy(int16_t{}) : copy(uint16_t{});
        case 4: return copy(int32_t{});
        default: return copy(int64_t{});
    }
}

int64_t RowReader::document_start(int64_t document) const {
    const int64_t sequence = boundaries_[document];
    return sequence == pointers_.size ? tokens_.size : pointers_[sequence] / tokens_.width;
}
