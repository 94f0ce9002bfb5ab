#include "kernels.h"

#ifdef HAS_X86_KERNELS
// After the standard headers, so that code shared with other files is built for any CPU.
#pragma GCC target("avx2,fma")
constexpr int LANES = 8;
#include "kernel_set.h"

const Kernels avx2_kernels = make_kernels("AVX2");
#endif
