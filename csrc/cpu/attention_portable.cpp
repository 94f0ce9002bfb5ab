#include "attention.h"

constexpr int LANES = 4;
#include "attention_kernel.h"

const AttentionKernel portable_attention{"portable", forward, backward};
