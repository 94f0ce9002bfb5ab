#include "pairs.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "batch.h"

namespace {

constexpr int64_t frame = 3;  // [CLS] and two [SEP]
constexpr int tries = 10;     // to find another document that has text

}  // namespace

PairReader::PairReader(const Text& text, const Framing& framing, const Pairing& pairing)
    : text_(text), framing_(framing), pairing_(pairing) {
    require(framing.usable >= frame + 2 && pairing.most > 0, "a row needs room for a pair");
}

std::vector<int64_t> PairReader::index() const {
    text_.check();
    std::vector<int64_t> starts;
    std::vector<Chunk> chunks;
    Cursor cursor{0, {text_.split, 0}};
    for (next_row(cursor, chunks); !chunks.empty(); next_row(cursor, chunks))
        starts.insert(starts.end(), {chunks[0].first, chunks[0].document});
    starts.insert(starts.end(), {cursor.sentence, text_.split.documents});
    return starts;
}

// As in BERT, a chunk takes sentences until it has reached its aim, and is shortened later.
void PairReader::next_row(Cursor& cursor, std::vector<Chunk>& chunks) const {
    chunks.clear();
    int64_t room = framing_.usable;
    while (cursor.document && static_cast<int64_t>(chunks.size()) < pairing_.most) {
        const int64_t document = *cursor.document;
        const int64_t first = std::max(cursor.sentence, text_.boundaries[document]), last = text_.boundaries[document + 1];
        if (first >= last) {
            ++cursor.document;
            continue;
        }
        int64_t end = std::min(first + 2, last);
        const int64_t copies = end - first == 1 ? 2 : 1;  // a lone sentence needs a partner
        if (!chunks.empty() && frame + copies * sentences(first, end).size() > room) break;
        for (const int64_t most = aim(document, room); end < last && sentences(first, end).size() < most;) ++end;
        room -= frame + copies * sentences(first, end).size();
        chunks.push_back({first, end, document});
        cursor.sentence = end;
    }
}

// Rows have the same borders for every seed, so this draw has none.
int64_t PairReader::aim(int64_t document, int64_t room) const {
    if (pairing_.single_sentences) return 0;
    const Draws draws(0, document, Purpose::pair);
    const int64_t most = framing_.usable - frame;
    return std::min<int64_t>(room - frame, draws.uniform(0) < pairing_.short_share ? 2 + draws.below(1, most - 1) : most);
}

void PairReader::read(const Extent& row, uint64_t key, const Text& partner, int32_t* ids, int32_t* positions,
                      int32_t* labels) const {
    Cursor cursor{row.offset, {text_.split, row.document}};
    std::vector<Chunk> chunks;
    next_row(cursor, chunks);
    const Draws draws(pairing_.seed, key, Purpose::pair);
    std::vector<Segment> segments(2 * chunks.size());
    std::vector<int32_t> drawn(chunks.size());
    for (size_t i = 0; i < chunks.size(); ++i)
        drawn[i] = split(chunks[i], partner, draws, i << 32, segments[2 * i], segments[2 * i + 1]);
    shorten(segments, Draws(pairing_.seed, key, Purpose::shortening));

    std::fill_n(labels, pairing_.most, Batch::no_label);
    int32_t* next = ids;
    for (size_t i = 0; i < chunks.size(); ++i) {
        int32_t *first = next++, parts = 0;
        *first = framing_.cls;
        for (const Segment& segment : {segments[2 * i], segments[2 * i + 1]}) {
            int32_t* after = segment.text->copy(segment.first, segment.end, framing_, next, ids + framing_.length - 1);
            if (after > next) *after++ = framing_.sep, ++parts;
            next = after;
        }
        if (parts == 0) next = first;
        std::iota(positions + (first - ids), positions + (next - ids), 0);
        if (parts > 0) *labels++ = parts == 2 ? drawn[i] : Batch::no_label;
    }
    std::fill(next, ids + framing_.length, framing_.pad);
    std::fill(positions + (next - ids), positions + framing_.length, -1);
}

// Returns the label: 1 if B doesn't follow A.
int32_t PairReader::split(const Chunk& chunk, const Text& partner, const Draws& draws, uint64_t place, Segment& a,
                          Segment& b) const {
    const int64_t count = chunk.end - chunk.first;
    const int64_t cut = chunk.first + 1 + (count > 1 ? draws.below(place, count - 1) : 0);
    a = sentences(chunk.first, cut), b = sentences(cut, chunk.end);
    if (pairing_.task == PairTask::none) return Batch::no_label;
    if (count > 1 && draws.uniform(place + 1) < 0.5) return 0;
    if (count > 1 && pairing_.task == PairTask::sop)
        std::swap(a, b);
    else
        b = from_another_document(chunk.document, partner, count > 1 ? b.size() : a.size(), draws, place + 2);
    return 1;
}

PairReader::Segment PairReader::from_another_document(int64_t own, const Text& partner, int64_t least,
                                                      const Draws& draws, uint64_t place) const {
    const bool is_alone = text_.split.size() == 1;
    const Text& text = is_alone ? partner : text_;
    for (int attempt = 0; attempt < tries && !(is_alone && &partner == &text_); ++attempt) {
        const uint64_t at = place + 2 * attempt;
        const int64_t document = is_alone ? text.split.pick(draws, at) : text.split.pick_other(own, draws, at);
        const int64_t begin = text.boundaries[document], last = text.boundaries[document + 1];
        if (begin == last) continue;
        const int64_t first = begin + draws.below(at + 1, last - begin);
        int64_t end = first + 1;
        while (!pairing_.single_sentences && end < last && text.start(end) - text.start(first) < least) ++end;
        return {&text, text.start(first), text.start(end)};
    }
    return {&text_, 0, 0};
}

// A token at a time from the row's longest segment, the later on a tie, at its front or its back.
void PairReader::shorten(std::vector<Segment>& segments, const Draws& sides) const {
    int64_t excess = frame * static_cast<int64_t>(segments.size() / 2) - framing_.usable;
    for (Segment& segment : segments) {
        segment.end = std::min(segment.end, segment.first + 2 * framing_.usable);  // bounds the loop below
        excess += segment.size();
    }
    const auto by_size = [](const Segment& one, const Segment& other) { return one.size() < other.size(); };
    for (; excess > 0; --excess) {
        Segment& longest = *std::max_element(segments.rbegin(), segments.rend(), by_size);
        const bool at_front = sides.bits(excess) & 1;
        longest.first += at_front, longest.end -= !at_front;
    }
}
