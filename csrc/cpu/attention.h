// Attention on the CPU, for one head of one sequence. The rule is in megabpdec_kernels/attention/reference.py.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <vector>

struct Matrix {
    float* data;
    int64_t row_stride;
    float* row(int64_t index) const { return data + index * row_stride; }
};

struct Head {
    int64_t queries, keys, size;
    Matrix query, key, value, out;
    float* normalisers;  // the log of each query's softmax denominator
    const int32_t* limits;
    const int32_t *token_keys, *site_keys;  // null without dropout
    int32_t threshold;
    float keep_scale;
    Matrix out_gradient, query_gradient, key_gradient, value_gradient;  // for the backward pass
};

// One source, attention_kernel.h, compiled for each instruction set.
struct AttentionKernel {
    const char* name;
    void (*forward)(const Head&);
    void (*backward)(const Head&);
};

#if defined(__x86_64__) && !defined(__clang__)
#define HAS_X86_KERNELS
extern const AttentionKernel avx2_attention, avx512_attention;
#endif
extern const AttentionKernel portable_attention;
