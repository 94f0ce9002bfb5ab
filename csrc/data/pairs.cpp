#include "pairs.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "batch.h"

namespace {

constexpr int64_t special_tokens = 3;  // [CLS] and two [SEP]
constexpr int tries = 10;     // to find another document that has text

}  // namespace

PairReader::PairReader(const DatasetView& dataset, const SampleFormat& format, const PairFormat& pairs)
    : dataset_(dataset), format_(format), pairs_(pairs) {
    require(format.usable >= special_tokens + 2 && pairs.max_pairs > 0, "a sample is too short for a pair");
}

std::vector<int64_t> PairReader::index() const {
    dataset_.check();
    std::vector<int64_t> starts;
    std::vector<Chunk> chunks;
    Cursor cursor{0, {dataset_.split, 0}};
    for (next_sample(cursor, chunks); !chunks.empty(); next_sample(cursor, chunks))
        starts.insert(starts.end(), {chunks[0].first, chunks[0].document});
    starts.insert(starts.end(), {cursor.sentence, dataset_.split.documents});
    return starts;
}

// As in BERT, a chunk takes sentences until it has reached its target length, and is shortened later.
void PairReader::next_sample(Cursor& cursor, std::vector<Chunk>& chunks) const {
    chunks.clear();
    int64_t free_slots = format_.usable;
    while (cursor.document && static_cast<int64_t>(chunks.size()) < pairs_.max_pairs) {
        const int64_t document = *cursor.document;
        const int64_t first = std::max(cursor.sentence, dataset_.boundaries[document]),
                      last = dataset_.boundaries[document + 1];
        if (first >= last) {
            ++cursor.document;
            continue;
        }
        int64_t end = std::min(first + 2, last);
        const int64_t copies = end - first == 1 ? 2 : 1;  // a lone sentence needs a partner
        if (!chunks.empty() && special_tokens + copies * sentences(first, end).size() > free_slots) break;
        for (const int64_t max_tokens = target_length(document, free_slots);
             end < last && sentences(first, end).size() < max_tokens;)
            ++end;
        free_slots -= special_tokens + copies * sentences(first, end).size();
        chunks.push_back({first, end, document});
        cursor.sentence = end;
    }
}

// This draw ignores the seed, so that the sample index is the same for every seed.
int64_t PairReader::target_length(int64_t document, int64_t free_slots) const {
    if (pairs_.single_sentences) return 0;
    const Draws draws(0, document, Purpose::pair);
    const int64_t max_tokens = format_.usable - special_tokens;
    return std::min<int64_t>(free_slots - special_tokens,
                             draws.uniform(0) < pairs_.short_share ? 2 + draws.below(1, max_tokens - 1) : max_tokens);
}

void PairReader::read(const SampleRange& sample, uint64_t mask_seed, const DatasetView& partner, int32_t* ids,
                      int32_t* positions, int32_t* labels) const {
    Cursor cursor{sample.offset, {dataset_.split, sample.document}};
    std::vector<Chunk> chunks;
    next_sample(cursor, chunks);
    const Draws draws(pairs_.seed, mask_seed, Purpose::pair);
    std::vector<Segment> segments(2 * chunks.size());
    std::vector<int32_t> drawn(chunks.size());
    for (size_t i = 0; i < chunks.size(); ++i)
        drawn[i] = split(chunks[i], partner, draws, i << 32, segments[2 * i], segments[2 * i + 1]);
    truncate(segments, Draws(pairs_.seed, mask_seed, Purpose::shortening));

    std::fill_n(labels, pairs_.max_pairs, Batch::no_label);
    int32_t* next = ids;
    for (size_t i = 0; i < chunks.size(); ++i) {
        int32_t *first = next++, parts = 0;
        *first = format_.cls;
        for (const Segment& segment : {segments[2 * i], segments[2 * i + 1]}) {
            int32_t* after = segment.dataset->copy(segment.first, segment.end, format_, next, ids + format_.length - 1);
            if (after > next) *after++ = format_.sep, ++parts;
            next = after;
        }
        if (parts == 0) next = first;
        std::iota(positions + (first - ids), positions + (next - ids), 0);
        if (parts > 0) *labels++ = parts == 2 ? drawn[i] : Batch::no_label;
    }
    std::fill(next, ids + format_.length, format_.pad);
    std::fill(positions + (next - ids), positions + format_.length, -1);
}

// Returns the label: 1 if B doesn't follow A.
int32_t PairReader::split(const Chunk& chunk, const DatasetView& partner, const Draws& draws, uint64_t counter,
                          Segment& a, Segment& b) const {
    const int64_t count = chunk.end - chunk.first;
    const int64_t cut = chunk.first + 1 + (count > 1 ? draws.below(counter, count - 1) : 0);
    a = sentences(chunk.first, cut), b = sentences(cut, chunk.end);
    if (pairs_.task == PairTask::none) return Batch::no_label;
    if (count > 1 && draws.uniform(counter + 1) < 0.5) return 0;
    if (count > 1 && pairs_.task == PairTask::sop)
        std::swap(a, b);
    else
        b = from_another_document(chunk.document, partner, count > 1 ? b.size() : a.size(), draws, counter + 2);
    return 1;
}

PairReader::Segment PairReader::from_another_document(int64_t excluded, const DatasetView& partner, int64_t min_tokens,
                                                      const Draws& draws, uint64_t counter) const {
    const bool is_alone = dataset_.split.size() == 1;
    const DatasetView& dataset = is_alone ? partner : dataset_;
    for (int attempt = 0; attempt < tries && !(is_alone && &partner == &dataset_); ++attempt) {
        const uint64_t at = counter + 2 * attempt;
        const int64_t document =
            is_alone ? dataset.split.pick(draws, at) : dataset.split.pick_other(excluded, draws, at);
        const int64_t begin = dataset.boundaries[document], last = dataset.boundaries[document + 1];
        if (begin == last) continue;
        const int64_t first = begin + draws.below(at + 1, last - begin);
        int64_t end = first + 1;
        while (!pairs_.single_sentences && end < last && dataset.start(end) - dataset.start(first) < min_tokens) ++end;
        return {&dataset, dataset.start(first), dataset.start(end)};
    }
    return {&dataset_, 0, 0};
}

// BERT's truncation: drop a token at a time from a random end of the longest segment (the later one on a tie).
void PairReader::truncate(std::vector<Segment>& segments, const Draws& sides) const {
    int64_t excess = special_tokens * static_cast<int64_t>(segments.size() / 2) - format_.usable;
    for (Segment& segment : segments) {
        segment.end = std::min(segment.end, segment.first + 2 * format_.usable);  // bounds the loop below
        excess += segment.size();
    }
    const auto by_size = [](const Segment& one, const Segment& other) { return one.size() < other.size(); };
    for (; excess > 0; --excess) {
        Segment& longest = *std::max_element(segments.rbegin(), segments.rend(), by_size);
        const bool at_front = sides.bits(excess) & 1;
        longest.first += at_front, longest.end -= !at_front;
    }
}
