// Compiles a function for AVX2 as well, and picks by the CPU when the module loads. Only for integer work,
// whose results can't differ. It must not throw: GCC 12 would end the process.
#pragma once

#include <cstdint>  // defines __GLIBC__, whose loader does the picking

#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__)
#define WIDE __attribute__((target_clones("avx2", "default")))
#else
#define WIDE
#endif
