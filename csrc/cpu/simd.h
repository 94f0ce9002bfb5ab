// Vectors of LANES floats, and how they are read from and written to a tensor's numbers.
#pragma once

namespace {

using Floats = float __attribute__((vector_size(4 * LANES)));
using Ints = int32_t __attribute__((vector_size(4 * LANES)));
using Words = uint32_t __attribute__((vector_size(4 * LANES)));

constexpr int64_t ceil_div(int64_t count, int64_t size) { return (count + size - 1) / size; }
constexpr int64_t round_up(int64_t count, int64_t size = LANES) { return ceil_div(count, size) * size; }

template <class Vector>
inline Vector load_bits(const void* from) {
    Vector vector;
    std::memcpy(&vector, from, sizeof vector);
    return vector;
}

inline Floats load(const float* from) { return load_bits<Floats>(from); }
inline void store(float* to, Floats vector) { std::memcpy(to, &vector, sizeof vector); }

#ifdef IN_BF16
enum class Scalar : uint16_t {};

inline Floats load(const Scalar* from) {
    return reinterpret_cast<Floats>(reinterpret_cast<Words>(_mm512_maskz_cvtepu16_epi32(-1, load_bits<__m256i>(from)))
                                    << 16);
}

inline void store(Scalar* to, Floats vector) {
    const __m256bh rounded = _mm512_cvtneps_pbh(vector);
    std::memcpy(to, &rounded, sizeof rounded);
}
#else
using Scalar = float;
#endif

inline Matrix<Scalar> typed(AnyMatrix matrix) {
    return {static_cast<Scalar*>(matrix.data), matrix.row_stride, matrix.column_stride};
}

// Out of line, since they are rare and would be compiled many times over.
template <class T>
[[gnu::noinline]] Floats load_partial(const T* from, int64_t count) {
    T some[LANES] = {};
    if (count > 0) std::memcpy(some, from, count * sizeof(T));
    return load(some);
}

template <class T>
[[gnu::noinline]] void store_partial(T* to, Floats vector, int64_t count) {
    T all[LANES];
    store(all, vector);
    std::memcpy(to, all, count * sizeof(T));
}

// Where a row may end: only `count` numbers are touched, and the other lanes are 0.
template <class T>
inline Floats load(const T* from, int64_t count) {
    return __builtin_expect(count >= LANES, 1) ? load(from) : load_partial(from, count);
}

template <class T>
inline void store(T* to, Floats vector, int64_t count) {
    __builtin_expect(count >= LANES, 1) ? store(to, vector) : store_partial(to, vector, count);
}

inline Floats splat(float value) { return value - Floats{}; }

inline Ints lanes_below(int64_t first, int64_t limit) {
    Ints lane{};
    for (int i = 0; i < LANES; ++i) lane[i] = i;
    return lane < static_cast<int32_t>(limit - first);
}

// The lanes of two vectors in turn, starting at lane FIRST of each.
template <int FIRST, int... LANE>
inline Floats interleaved(Floats a, Floats b, std::integer_sequence<int, LANE...>) {
#ifdef __clang__
    return __builtin_shufflevector(a, b, (FIRST + LANE / 2 + LANE % 2 * LANES)...);
#else
    return __builtin_shuffle(a, b, Ints{(FIRST + LANE / 2 + LANE % 2 * LANES)...});
#endif
}

inline Floats low_halves(Floats a, Floats b) { return interleaved<0>(a, b, std::make_integer_sequence<int, LANES>{}); }
inline Floats high_halves(Floats a, Floats b) {
    return interleaved<LANES / 2>(a, b, std::make_integer_sequence<int, LANES>{});
}

[[gnu::always_inline]] inline void transpose(Floats (&rows)[LANES]) {
#pragma GCC unroll 4
    for (int round = 1; round < LANES; round *= 2) {
        Floats shuffled[LANES];
#pragma GCC unroll 8
        for (int i = 0; i < LANES / 2; ++i) {
            shuffled[2 * i] = low_halves(rows[i], rows[i + LANES / 2]);
            shuffled[2 * i + 1] = high_halves(rows[i], rows[i + LANES / 2]);
        }
#pragma GCC unroll 16
        for (int i = 0; i < LANES; ++i) rows[i] = shuffled[i];
    }
}

inline float reduce_sum(Floats vector) {
    for (int round = 1; round < LANES; round *= 2) vector = low_halves(vector, vector) + high_halves(vector, vector);
    return vector[0];
}

inline Floats lane_max(Floats a, Floats b) { return a > b ? a : b; }

inline float reduce_max(Floats vector) {
    for (int round = 1; round < LANES; round *= 2)
        vector = lane_max(low_halves(vector, vector), high_halves(vector, vector));
    return vector[0];
}

// For x <= 0, to within two units in the last place. It is 0 below -60, so that products stay clear of
// denormal numbers, which are slow. A NaN stays a NaN.
inline Floats fast_exp(Floats x) {
    const Floats shifted = x * 1.44269504f + 12582912.0f;  // 1.5 * 2^23 rounds to a whole number
    const Floats twos = shifted - 12582912.0f;
    const Floats rest = (x - twos * 0.693359375f) + twos * 2.12194440e-4f;  // log 2, in two parts
    Floats series = splat(1.0f / 5040);
    for (const float term : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f})
        series = series * rest + term;
    const auto power = reinterpret_cast<Floats>((reinterpret_cast<Words>(shifted) + 127) << 23);
    return x < -60.0f ? Floats{} : series * power;
}

// Padded to whole vectors, and one more: a stride that is a power of two would map all rows to one cache set.
inline Matrix<float> scratch_matrix(Scratch& scratch, int64_t rows, int64_t columns) {
    const int64_t stride = round_up(columns) + LANES;
    return {scratch.floats(rows * stride), stride};
}

}  // namespace
