// One sequence of a row, on its way from text to a batch.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

struct Sequence {
    const int32_t* ids;  // as written
    int length;
    int slot;  // of its first token in the row. A draw is placed by a slot, so no two sequences share one

    std::vector<int32_t> inputs;  // what the model reads in place of `ids`
    std::vector<int> targets;     // positions, in any order
};

// Calls `visit(slot, length)` for each sequence of a row.
template <class Visit>
void for_each_sequence(const int32_t* positions, int row_length, Visit visit) {
    for (int start = 0, end; start < row_length && positions[start] >= 0; start = end) {
        // Positions count up from 0, so the end can be found by halving.
        const auto goes_on = [&](const int32_t& position) { return position == &position - (positions + start); };
        end = std::partition_point(positions + start + 1, positions + row_length, goes_on) - positions;
        visit(start, end - start);
    }
}
