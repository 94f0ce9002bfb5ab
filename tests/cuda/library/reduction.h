// NCCL's types, and the arithmetic of its reductions.
#pragma once

#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include <algorithm>

#include "standin.h"

namespace standin {

// Numbered as in nccl.h.
enum Type { INT8, UINT8, INT32, UINT32, INT64, UINT64, FLOAT16, FLOAT32, FLOAT64, BFLOAT16 };
enum Reduction { SUM, PRODUCT, MAXIMUM, MINIMUM, AVERAGE };

// Calls `function` with a zero of the C++ type.
template <class Function>
auto with_type(Type type, Function function) {
    switch (type) {
        case INT8: return function(int8_t{});
        case UINT8: return function(uint8_t{});
        case INT32: return function(int32_t{});
        case UINT32: return function(uint32_t{});
        case INT64: return function(int64_t{});
        case UINT64: return function(uint64_t{});
        case FLOAT16: return function(c10::Half{});
        case FLOAT32: return function(float{});
        case FLOAT64: return function(double{});
        case BFLOAT16: return function(c10::BFloat16{});
    }
    fail("NCCL was given an unknown type");
}

inline size_t size_of(Type type) {
    return with_type(type, [](auto zero) { return sizeof zero; });
}

template <class T>
T combine(T left, T right, Reduction reduction) {
    switch (reduction) {
        case SUM:
        case AVERAGE: return left + right;
        case PRODUCT: return left * right;
        case MAXIMUM: return std::max(left, right);
        case MINIMUM: return std::min(left, right);
    }
    fail("NCCL was given an unknown reduction");
}

// `parts` holds `count` elements from each rank. Every partial result is rounded, as on a ring.
inline void reduce(void* out, const void* parts, size_t count, int ranks, Type type, Reduction reduction) {
    with_type(type, [&](auto zero) {
        using T = decltype(zero);
        const T* values = static_cast<const T*>(parts);
        for (size_t index = 0; index < count; ++index) {
            T total = values[index];
            for (int rank = 1; rank < ranks; ++rank) total = combine(total, values[rank * count + index], reduction);
            static_cast<T*>(out)[index] = reduction == AVERAGE ? T(total / T(ranks)) : total;
        }
    });
}

}  // namespace standin
