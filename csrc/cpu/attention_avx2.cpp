#include "attention.h"

#ifdef HAS_X86_KERNELS
// After the standard headers, so that code shared with other files is built for any CPU.
#pragma GCC target("avx2,fma")
constexpr int LANES = 8;
#include "attention_kernel.h"

const AttentionKernel avx2_attention{"AVX2", forward, backward};
#endif
