// The kernels' arguments. The kernels have one source, which is compiled for each instruction set.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "scratch.h"

template <class T>
struct Matrix {
    T* data;
    int64_t row_stride, column_stride = 1;

    T* at(int64_t row, int64_t column = 0) const { return data + row * row_stride + column * column_stride; }
    Matrix from(int64_t row, int64_t column = 0) const {
        return {data ? at(row, column) : data, row_stride, column_stride};
    }
    Matrix transposed() const { return {data, column_stride, row_stride}; }
};

// Of the type that the kernel works on: fp32 or bf16.
using AnyMatrix = Matrix<void>;

// One sequence's queries in the order of visiting, and the keys that each sees. See attention/reference.py.
struct KeyRanges {
    const int32_t *order, *starts;  // null without a window
    const int32_t* ends;
    int64_t first_query;  // in the batch, which is where `order` counts from

    int64_t row(int64_t query) const { return order ? order[query] - first_query : query; }
    int64_t start(int64_t query) const { return starts ? starts[query] : 0; }
};

// The relative terms of one head of one sequence. See attention/reference.py.
struct RelativeTerms {
    const int32_t* buckets;  // indexed by distance, which may be negative; null without relative terms
    int32_t min_distance, max_distance;  // beyond these, the bucket no longer changes
    int64_t num_buckets;
    const int32_t *query_positions, *key_positions;
    const float* bias;  // any of the three tables may be null
    AnyMatrix keys, queries;
    float* grad_bias;  // the backward pass adds to these three
    Matrix<float> grad_keys, grad_queries;
};

// One head of one sequence.
struct AttentionHead {
    int64_t queries, keys, size;
    AnyMatrix query, key, value, out;
    float* lse;  // each query's log-sum-exp
    KeyRanges ranges;
    const int32_t *token_seeds, *site_seeds;  // null without dropout
    int32_t threshold;
    float dropout_scale, softmax_scale;
    RelativeTerms relative;
    AnyMatrix grad_out, grad_query, grad_key, grad_value;  // for the backward pass
};

// out = addend + left * right. Each operand is row-major or column-major, and `addend` may be null, or `out`.
struct Gemm {
    int64_t rows, depth, columns;
    AnyMatrix left, right, addend, out;
};

struct Norm {
    int64_t width;
    float epsilon;
    bool subtracts_mean;  // LayerNorm does, and RMSNorm doesn't
    AnyMatrix in, grad_out, out;  // given the output's gradient, `out` gets the input's
    AnyMatrix weight, bias;
};

struct Kernels {
    const char* name;
    bool takes_bf16;  // and otherwise fp32
    void (*attend)(const std::vector<AttentionHead>&);  // some heads of one sequence
    void (*attend_backward)(const std::vector<AttentionHead>&);
    void (*gemm)(const Gemm&, int thread, int threads);
    // Only in bf16. Going backward, it adds the weight's gradient to `column_sums`, and after it the bias's.
    void (*layer_norm)(const Norm&, int64_t first_row, int64_t end, float* column_sums);
};

#if defined(__x86_64__) && !defined(__clang__)
#define HAS_X86_KERNELS
extern const Kernels avx2_kernels, avx512_kernels;
#if __GNUC__ >= 11
#define HAS_BF16_KERNELS
extern const Kernels avx512_bf16_kernels;
#endif
#endif
extern const Kernels portable_kernels;
