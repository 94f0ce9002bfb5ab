// A cache-blocked GEMM of any size. Only the depth sets the order of a sum, so the number of threads changes no bit.
#pragma once

#include "panels.h"

namespace {

// The left operand's block (3 MB) stays in the third-level cache, and a strip of the right one's in the second.
constexpr int64_t BLOCK_DEPTH = 768 * PER_LANE, BLOCK_ROWS = 1024, BLOCK_COLUMNS = 1536, STRIP = 12 * LANES;

// The size of equal parts that are no larger than `max_size`.
inline int64_t part_size(int64_t count, int64_t max_size, int64_t multiple) {
    return round_up(ceil_div(count, ceil_div(count, max_size)), multiple);
}

inline void gemm_block(Matrix<Scalar> left, Matrix<Scalar> right, Matrix<Scalar> addend, Matrix<Scalar> out,
                       int64_t rows, int64_t depth, int64_t columns) {
    thread_local Scratch left_buffer, right_buffer, acc_buffer;
    const int64_t part = part_size(depth, BLOCK_DEPTH, LANES * PER_LANE);
    const Matrix<float> sums = depth > part ? scratch_matrix(acc_buffer, rows, columns) : Matrix<float>{};
    for (int64_t k = 0; k < depth; k += part) {
        const int64_t deep = std::min(part, depth - k);
        const bool is_first = k == 0, is_last = k + deep == depth;
        const Panels lefts = pack(left_buffer, left.from(0, k), rows, deep);
        for (int64_t column = 0; column < columns; column += STRIP) {
            const int64_t width = std::min(STRIP, columns - column);
            const Panels rights = pack(right_buffer, right.from(k, column).transposed(), width, deep);
            for (int64_t row = 0; row < rows; row += LANES) {
                const auto add = [&](auto to, auto from) {
                    const int64_t height = std::min<int64_t>(LANES, rows - row);
                    gemm_packed(lefts.from(row), rights, height, deep, width, to.from(row, column),
                                from.from(row, column));
                };
                if (is_last) is_first ? add(out, addend) : add(out, sums);
                else is_first ? add(sums, addend) : add(sums, sums);
            }
        }
    }
}

// Threads form the grid in which each has the least to pack.
inline int64_t threads_down(const Gemm& gemm, int threads) {
    const auto lines = [&](int down) { return ceil_div(gemm.rows, down) + ceil_div(gemm.columns, threads / down); };
    int best = 1;
    for (int down = 2; down <= threads; ++down)
        if (threads % down == 0 && lines(down) < lines(best)) best = down;
    return best;
}

void gemm_partition(const Gemm& gemm, int thread, int threads) {
    const int64_t down = threads_down(gemm, threads), across = threads / down;
    const auto edge = [](int64_t count, int64_t index, int64_t partitions) {
        return std::min(count, ceil_div(count, LANES) * index / partitions * LANES);
    };
    const int64_t top = edge(gemm.rows, thread % down, down), bottom = edge(gemm.rows, thread % down + 1, down);
    const int64_t first = edge(gemm.columns, thread / down, across);
    const int64_t end = edge(gemm.columns, thread / down + 1, across);
    if (top == bottom || first == end) return;
    const int64_t height = part_size(bottom - top, BLOCK_ROWS, LANES);
    // Only a GEMM that is deeper than a block has sums to keep, which limits its width.
    const int64_t width = gemm.depth > BLOCK_DEPTH ? part_size(end - first, BLOCK_COLUMNS, STRIP) : end - first;
    for (int64_t row = top; row < bottom; row += height)
        for (int64_t column = first; column < end; column += width)
            gemm_block(typed(gemm.left).from(row), typed(gemm.right).from(0, column),
                       typed(gemm.addend).from(row, column), typed(gemm.out).from(row, column),
                       std::min(height, bottom - row), gemm.depth, std::min(width, end - column));
}

}  // namespace
