// Vectors of LANES floats, and a small matrix product on them. Include it once, after choosing LANES.
#pragma once

namespace {

using Floats = float __attribute__((vector_size(4 * LANES)));
using Ints = int32_t __attribute__((vector_size(4 * LANES)));
using Words = uint32_t __attribute__((vector_size(4 * LANES)));

constexpr int PANEL = 2 * LANES;  // columns in a tile of the product
constexpr int TILE_ROWS = 6;      // 12 sums and 3 operands fit in 16 registers

inline int64_t padded(int64_t count) { return (count + PANEL - 1) / PANEL * PANEL; }

template <class Vector = Floats>
inline Vector load(const void* from) {
    Vector vector;
    std::memcpy(&vector, from, sizeof vector);
    return vector;
}

inline void store(float* to, Floats vector) { std::memcpy(to, &vector, sizeof vector); }

inline Floats splat(float value) { return value - Floats{}; }

inline Ints lanes_below(int64_t first, int64_t limit) {
    Ints lane{};
    for (int i = 0; i < LANES; ++i) lane[i] = i;
    return lane < static_cast<int32_t>(limit - first);
}

// For x <= 0, to within two units in the last place. It is 0 below -60, so that products stay clear of
// denormal numbers, which are slow. A NaN stays a NaN.
inline Floats exponential(Floats x) {
    const Floats shifted = x * 1.44269504f + 12582912.0f;  // 1.5 * 2^23 rounds to a whole number
    const Floats twos = shifted - 12582912.0f;
    const Floats rest = (x - twos * 0.693359375f) + twos * 2.12194440e-4f;  // log 2, in two parts
    Floats series = splat(1.0f / 5040);
    for (const float term : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) series = series * rest + term;
    const auto power = reinterpret_cast<Floats>((reinterpret_cast<Words>(shifted) + 127) << 23);
    return x < -60.0f ? Floats{} : series * power;
}

// The left factor of a product: any strides, so a transpose costs nothing.
struct Strided {
    const float* data;
    int64_t row_stride, column_stride;
};

// The right factor: PANEL columns at a time, each panel's rows back to back, and zeros past the last column.
class Panels {
public:
    void pack(Strided from, int64_t rows, int64_t columns, float scale = 1) {
        rows_ = rows;
        values_.resize(rows * padded(columns));
        for (int64_t first = 0; first < columns; first += PANEL) {
            const int64_t width = std::min<int64_t>(PANEL, columns - first);
            for (int64_t row = 0; row < rows; ++row) {
                const float* source = from.data + row * from.row_stride + first * from.column_stride;
                float* target = &values_[first * rows + row * PANEL];
                for (int64_t i = 0; i < width; ++i) target[i] = source[i * from.column_stride] * scale;
                for (int64_t i = width; i < PANEL; ++i) target[i] = 0;
            }
        }
    }
    const float* panel(int64_t first_column) const { return values_.data() + first_column * rows_; }

private:
    std::vector<float> values_;
    int64_t rows_ = 0;
};

template <int ROWS>
inline void multiply_tile(Strided left, const float* panel, int64_t rows, int64_t depth, Matrix out, bool adds) {
    if constexpr (ROWS > 1)
        if (rows < ROWS) return multiply_tile<ROWS - 1>(left, panel, rows, depth, out, adds);
    Floats low[ROWS] = {}, high[ROWS] = {};
    for (int64_t k = 0; k < depth; ++k) {
        const Floats right_low = load(panel + k * PANEL), right_high = load(panel + k * PANEL + LANES);
#pragma GCC unroll 8
        for (int row = 0; row < ROWS; ++row) {
            const Floats factor = splat(left.data[row * left.row_stride + k * left.column_stride]);
            low[row] += factor * right_low;
            high[row] += factor * right_high;
        }
    }
#pragma GCC unroll 8
    for (int row = 0; row < ROWS; ++row) {
        float* target = out.row(row);
        store(target, adds ? low[row] + load(target) : low[row]);
        store(target + LANES, adds ? high[row] + load(target + LANES) : high[row]);
    }
}

// out = left * right, or out += that. It writes whole panels, so `out` needs padded(columns) of them.
inline void multiply(Strided left, const Panels& right, int64_t rows, int64_t depth, int64_t columns, Matrix out,
                     bool adds = false) {
    for (int64_t column = 0; column < columns; column += PANEL) {
        for (int64_t row = 0; row < rows; row += TILE_ROWS) {
            const Strided tile{left.data + row * left.row_stride, left.row_stride, left.column_stride};
            multiply_tile<TILE_ROWS>(tile, right.panel(column), rows - row, depth, {out.row(row) + column, out.row_stride}, adds);
        }
    }
}

}  // namespace
