#include "rows.h"

#include <algorithm>
#include <numeric>

RowReader::RowReader(const Text& text, const Framing& framing) : text_(text), framing_(framing) {
    require(framing.usable > 2 && framing.usable <= framing.length, "a row needs room for [CLS], [SEP] and a token");
}

std::vector<int64_t> RowReader::index() const {
    text_.check();
    std::vector<int64_t> starts;
    int64_t offset = 0, room = 0;
    for (DocumentIterator next(text_.split, 0); next; ++next) {
        const int64_t document = *next;
        offset = text_.document_start(document);
        if (text_.document_start(document + 1) > offset) room -= framing_.spare + (framing_.separate_documents ? 2 : 1);
        for (int64_t s = text_.boundaries[document]; s < text_.boundaries[document + 1]; ++s) {
            int64_t left = text_.lengths[s];
            if (left <= framing_.usable - 2 && left > std::max<int64_t>(room, 0)) room = 0;
            while (left > 0) {
                if (room <= 0) {
                    starts.insert(starts.end(), {offset, document});
                    room = framing_.usable - 2;
                }
                const int64_t taken = std::min(left, room);
                left -= taken, room -= taken, offset += taken;
            }
        }
    }
    starts.insert(starts.end(), {offset, text_.split.documents});
    return starts;
}

void RowReader::prefetch(const Extent& row) const {
    const Tokens& tokens = text_.tokens;
    if (row.offset < 0 || row.end > tokens.size) return;
    const int64_t end = std::min(row.end, row.offset + framing_.length);
    for (int64_t byte = row.offset * tokens.width; byte < end * tokens.width; byte += 64)
        __builtin_prefetch(static_cast<const char*>(tokens.data) + byte);
}

void RowReader::read(const Extent& row, int32_t* ids, int32_t* positions) const {
    auto [offset, first_document, end] = row;
    require(0 <= offset && offset <= end && end <= text_.tokens.size, "a row lies outside it");
    int64_t used = 0;
    for (DocumentIterator document(text_.split, first_document); document && offset < end; ++document) {
        offset = std::clamp(text_.document_start(*document), offset, end);
        const int64_t stop = std::clamp(text_.document_start(*document + 1), offset, end);
        const bool opens_sequence = used == 0 || framing_.separate_documents;
        int32_t* text = ids + std::min(used + opens_sequence, framing_.length);
        int32_t* after = text_.copy(offset, stop, framing_, text, ids + framing_.length - 1);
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
