// Every kernel, for one instruction set. Include it once, after choosing LANES and, for bf16, defining IN_BF16.
#pragma once

#include "attention_kernel.h"
#include "gemm_kernel.h"
#ifdef IN_BF16
#include "norm_kernel.h"
#endif

namespace {

// A constant, so that loading the module runs no instruction that the CPU may lack.
constexpr Kernels make_kernels(const char* name) {
#ifdef IN_BF16
    return {name, true, attend, attend_backward, gemm_partition, layer_norm};
#else
    return {name, false, attend, attend_backward, gemm_partition, nullptr};
#endif
}

}  // namespace
