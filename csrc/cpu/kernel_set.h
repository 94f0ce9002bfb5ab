// Every kernel, for one instruction set. Include it once, after choosing LANES and, for bf16, defining IN_BF16.
#pragma once

#include "attention_kernel.h"
#include "product_kernel.h"
#ifdef IN_BF16
#include "norm_kernel.h"
#endif

namespace {

// A constant, so that loading the module runs no instruction that the CPU may lack.
constexpr Kernels kernels_named(const char* name) {
#ifdef IN_BF16
    return {name, true, attend, attend_backward, multiply_share, layer_norm};
#else
    return {name, false, attend, attend_backward, multiply_share, nullptr};
#endif
}

}  // namespace
