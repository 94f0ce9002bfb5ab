#include "kernels.h"

#ifdef HAS_X86_KERNELS
// After the standard headers, so that code shared with other files is built for any CPU.
#pragma GCC target("avx512f,avx512dq,fma")
constexpr int LANES = 16;
#include "kernel_set.h"

const Kernels avx512_kernels = make_kernels("AVX-512");
#endif
