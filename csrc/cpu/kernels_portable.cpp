#include "kernels.h"

constexpr int LANES = 4;
#include "kernel_set.h"

const Kernels portable_kernels = make_kernels("portable");
