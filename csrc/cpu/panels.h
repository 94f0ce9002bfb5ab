// GEMM on two blocks that fit the cache. Both are first packed into panels, in the microkernel's reading order.
#pragma once

#include "simd.h"

namespace {

// A lane holds what one instruction multiplies: an fp32 number, or two bf16 numbers that are neighbours in depth.
constexpr int PER_LANE = sizeof(float) / sizeof(Scalar);

// The accumulators that are held in registers: 24 of AVX-512's 32, or 12 of 16.
constexpr int TILE_ROWS = LANES == 16 ? 8 : 4, TILE_VECTORS = 3;

// `lanes_along` reads a vector of lanes from one line, and `lanes_across` one lane from each of LANES lines.
#ifdef IN_BF16
inline Floats multiply_add(Floats sums, Floats a, Floats b) {
    return _mm512_dpbf16_ps(sums, reinterpret_cast<__m512bh>(a), reinterpret_cast<__m512bh>(b));
}

inline Floats lanes_along(const Scalar* from, int64_t count) {
    const __mmask32 present = count >= 32 ? ~0u : (1u << count) - 1;
    return reinterpret_cast<Floats>(_mm512_maskz_loadu_epi16(present, from));
}

inline Floats lanes_along(const float* from, int64_t count) {
    return reinterpret_cast<Floats>(_mm512_cvtne2ps_pbh(load(from + LANES, count - LANES), load(from, count)));
}

template <class T>
inline Floats lanes_across(const T* from, int64_t count, int64_t stride, int64_t depth) {
    const Floats first = load(from, count), second = depth > 1 ? load(from + stride, count) : Floats{};
    if constexpr (sizeof(T) == sizeof(float)) {
        const auto rounded = reinterpret_cast<__m512i>(_mm512_cvtne2ps_pbh(second, first));
        const Words order = Words{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} * 0x10001 + (LANES << 16);
        return reinterpret_cast<Floats>(_mm512_permutexvar_epi16(reinterpret_cast<__m512i>(order), rounded));
    }
    return reinterpret_cast<Floats>(reinterpret_cast<Words>(first) >> 16 | reinterpret_cast<Words>(second));
}
#else
inline Floats multiply_add(Floats sums, Floats a, Floats b) { return sums + a * b; }
inline Floats lanes_along(const float* from, int64_t count) { return load(from, count); }
inline Floats lanes_across(const float* from, int64_t count, int64_t, int64_t) { return load(from, count); }
#endif

// An operand's lines are the left one's rows, or the right one's columns. A panel holds LANES of them, with one vector
// for each step in depth, and zeros past the last line.
struct Panels {
    float* data;
    int64_t stride;

    float* at(int64_t line) const { return data + line / LANES * stride + line % LANES; }
    Panels from(int64_t line) const { return {at(line), stride}; }  // which must start a panel
    Panels from_depth(int64_t depth) const { return {data + depth / PER_LANE * LANES, stride}; }
};

inline Panels scratch_panels(Scratch& scratch, int64_t lines, int64_t depth) {
    const int64_t stride = (round_up(ceil_div(depth, PER_LANE)) + 1) * LANES;
    return {scratch.floats(ceil_div(lines, LANES) * stride), stride};
}

// `from` has a row for each line.
template <class T>
[[gnu::noinline]] void pack_into(Panels panels, Matrix<T> from, int64_t lines, int64_t depth) {
    const int64_t steps = ceil_div(depth, PER_LANE);
    if (from.column_stride == 1) {
        for (int64_t line = 0; line < lines; line += LANES)
            for (int64_t step = 0; step < steps; step += LANES) {
                const int64_t k = step * PER_LANE;
                const T* source = from.at(line, k);
                Floats square[LANES];
#pragma GCC unroll 16
                for (int i = 0; i < LANES; ++i, source += from.row_stride) {
                    __builtin_prefetch(source + LANES * from.row_stride, 0, 2);
                    square[i] = line + i < lines ? lanes_along(source, depth - k) : Floats{};
                }
                transpose(square);
                float* target = panels.at(line) + step * LANES;
#pragma GCC unroll 16
                for (int i = 0; i < LANES; ++i) store(target + i * LANES, square[i]);
            }
    } else {
        constexpr int64_t RUN = 8;  // steps that are written together, while the next are fetched
        for (int64_t first = 0; first < steps; first += RUN)
            for (int64_t line = 0; line < lines; line += LANES) {
                float* target = panels.at(line);
                for (int64_t step = first; step < std::min(steps, first + RUN); ++step) {
                    const int64_t k = step * PER_LANE;
                    const T* source = from.data + line + k * from.column_stride;
                    for (int i = 0; i < PER_LANE; ++i)
                        __builtin_prefetch(source + (RUN * PER_LANE + i) * from.column_stride, 0, 2);
                    store(target + step * LANES, lanes_across(source, lines - line, from.column_stride, depth - k));
                }
            }
    }
}

template <class T>
Panels pack(Scratch& scratch, Matrix<T> from, int64_t lines, int64_t depth) {
    const Panels panels = scratch_panels(scratch, lines, depth);
    pack_into(panels, from, lines, depth);
    return panels;
}

using Tile = Floats[TILE_ROWS][TILE_VECTORS];

template <int VECTORS>
[[gnu::noinline]] void microkernel(const float* left, Panels right, int64_t steps, Tile& tile) {
    Floats sums[TILE_ROWS][VECTORS] = {};
    for (int64_t at = 0; at < steps * LANES; at += LANES) {
        __builtin_prefetch(left + at + 32 * LANES);
        Floats columns[VECTORS];
#pragma GCC unroll 4
        for (int i = 0; i < VECTORS; ++i) columns[i] = load(right.data + i * right.stride + at);
#pragma GCC unroll 8
        for (int row = 0; row < TILE_ROWS; ++row) {
            const auto factor = reinterpret_cast<Floats>(load_bits<uint32_t>(left + at + row) + Words{});
#pragma GCC unroll 4
            for (int i = 0; i < VECTORS; ++i) sums[row][i] = multiply_add(sums[row][i], factor, columns[i]);
        }
    }
#pragma GCC unroll 8
    for (int row = 0; row < TILE_ROWS; ++row)
#pragma GCC unroll 4
        for (int i = 0; i < VECTORS; ++i) tile[row][i] = sums[row][i];
}

// out = addend + left * right, summed in fp32. `addend` may be null, or `out`.
template <class Out, class Start = float>
[[gnu::noinline]] void gemm_packed(Panels left, Panels right, int64_t rows, int64_t depth, int64_t columns,
                                   Matrix<Out> out, Matrix<Start> addend = {}) {
    for (int64_t column = 0, vectors; column < columns; column += vectors * LANES) {
        const int64_t rest = ceil_div(columns - column, LANES);
        vectors = rest == 4 ? 2 : std::min<int64_t>(rest, TILE_VECTORS);  // a tile of one vector waits for its loads
        const auto kernel = vectors == 3 ? microkernel<3> : vectors == 2 ? microkernel<2> : microkernel<1>;
        const int64_t width = std::min(vectors * LANES, columns - column);
        for (int64_t first = 0; first < rows; first += TILE_ROWS) {
            const int64_t height = std::min<int64_t>(TILE_ROWS, rows - first);
            if (depth > 128)  // a shallow GEMM's output is in the cache, or wouldn't arrive in time
                for (int64_t row = first; row < first + height; ++row)
                    for (int64_t i = 0; i < vectors; ++i) {
                        __builtin_prefetch(out.at(row, column) + i * LANES + LANES - 1, 1, 2);
                        if (addend.data) __builtin_prefetch(addend.at(row, column) + i * LANES + LANES - 1, 0, 2);
                    }
            Tile tile;
            kernel(left.at(first), right.from(column), ceil_div(depth, PER_LANE), tile);
            for (int64_t row = 0; row < height; ++row) {
                Out* target = out.at(first + row) + column;
                const Start* source = addend.data ? addend.at(first + row) + column : nullptr;
#pragma GCC unroll 4
                for (int i = 0; i < TILE_VECTORS; ++i) {
                    const int64_t count = width - i * LANES;
                    if (count <= 0) break;
                    store(target + i * LANES, source ? tile[row][i] + load(source + i * LANES, count) : tile[row][i],
                          count);
                }
            }
        }
    }
}

}  // namespace
