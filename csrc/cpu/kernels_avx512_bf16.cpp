#include "kernels.h"

#ifdef HAS_BF16_KERNELS
// After the standard headers, so that code shared with other files is built for any CPU.
#pragma GCC target("avx512f,avx512dq,avx512bw,avx512vl,avx512bf16,fma")
constexpr int LANES = 16;
#define IN_BF16
#include "kernel_set.h"

const Kernels avx512_bf16_kernels = make_kernels("AVX-512 bf16");
#endif
