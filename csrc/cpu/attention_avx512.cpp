#include "attention.h"

#ifdef HAS_X86_KERNELS
// After the standard headers, so that code shared with other files is built for any CPU.
#pragma GCC target("avx512f,avx512dq,fma")
constexpr int LANES = 16;
#include "attention_kernel.h"

const AttentionKernel avx512_attention{"AVX-512", forward, backward};
#endif
