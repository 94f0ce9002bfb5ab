// A product of any size, in blocks. Only the depth sets the order of a sum, so the number of threads changes no bit.
#pragma once

#include "panels.h"

namespace {

// The left factor's block (3 MB) stays in the third-level cache, and a strip of the right one's in the second.
constexpr int64_t BLOCK_DEPTH = 768 * PER_LANE, BLOCK_ROWS = 1024, BLOCK_COLUMNS = 1536, STRIP = 12 * LANES;

// The size of equal parts that are no larger than `most`.
inline int64_t part_size(int64_t count, int64_t most, int64_t multiple) {
    return padded(divide_up(count, divide_up(count, most)), multiple);
}

inline void multiply_block(Matrix<Number> left, Matrix<Number> right, Matrix<Number> start, Matrix<Number> out,
                           int64_t rows, int64_t depth, int64_t columns) {
    thread_local Scratch for_left, for_right, for_sums;
    const int64_t part = part_size(depth, BLOCK_DEPTH, LANES * PER_LANE);
    const Matrix<float> sums = depth > part ? matrix_in(for_sums, rows, columns) : Matrix<float>{};
    for (int64_t k = 0; k < depth; k += part) {
        const int64_t deep = std::min(part, depth - k);
        const bool is_first = k == 0, is_last = k + deep == depth;
        const Panels lefts = pack(for_left, left.from(0, k), rows, deep);
        for (int64_t column = 0; column < columns; column += STRIP) {
            const int64_t width = std::min(STRIP, columns - column);
            const Panels rights = pack(for_right, right.from(k, column).transposed(), width, deep);
            for (int64_t row = 0; row < rows; row += LANES) {
                const auto add = [&](auto to, auto from) {
                    const int64_t height = std::min<int64_t>(LANES, rows - row);
                    multiply(lefts.from(row), rights, height, deep, width, to.from(row, column), from.from(row, column));
                };
                if (is_last) is_first ? add(out, start) : add(out, sums);
                else is_first ? add(sums, start) : add(sums, sums);
            }
        }
    }
}

// Threads form the grid in which each has the least to pack.
inline int64_t threads_down(const Product& product, int threads) {
    const auto lines = [&](int down) { return divide_up(product.rows, down) + divide_up(product.columns, threads / down); };
    int best = 1;
    for (int down = 2; down <= threads; ++down)
        if (threads % down == 0 && lines(down) < lines(best)) best = down;
    return best;
}

void multiply_share(const Product& product, int thread, int threads) {
    const int64_t down = threads_down(product, threads), across = threads / down;
    const auto edge = [](int64_t count, int64_t index, int64_t shares) {
        return std::min(count, divide_up(count, LANES) * index / shares * LANES);
    };
    const int64_t top = edge(product.rows, thread % down, down), bottom = edge(product.rows, thread % down + 1, down);
    const int64_t first = edge(product.columns, thread / down, across), end = edge(product.columns, thread / down + 1, across);
    if (top == bottom || first == end) return;
    const int64_t height = part_size(bottom - top, BLOCK_ROWS, LANES);
    // Only a product that is deeper than a block has sums to keep, which limits its width.
    const int64_t width = product.depth > BLOCK_DEPTH ? part_size(end - first, BLOCK_COLUMNS, STRIP) : end - first;
    for (int64_t row = top; row < bottom; row += height)
        for (int64_t column = first; column < end; column += width)
            multiply_block(numbers(product.left).from(row), numbers(product.right).from(0, column),
                           numbers(product.start).from(row, column), numbers(product.out).from(row, column),
                           std::min(height, bottom - row), product.depth, std::min(width, end - column));
}

}  // namespace
