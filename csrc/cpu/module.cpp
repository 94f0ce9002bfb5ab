#include "attention_binding.h"
#include "dropout_binding.h"
#include "gemm_binding.h"
#include "norm_binding.h"

namespace {

// Widest first.
std::vector<const Kernels*> kernels_for_this_cpu() {
    std::vector<const Kernels*> kernels;
#ifdef HAS_X86_KERNELS
    const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq");
#ifdef HAS_BF16_KERNELS
    if (avx512 && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") &&
        __builtin_cpu_supports("avx512bf16"))
        kernels.push_back(&avx512_bf16_kernels);
#endif
    if (avx512) kernels.push_back(&avx512_kernels);
    if (avx2) kernels.push_back(&avx2_kernels);
#endif
    kernels.push_back(&portable_kernels);
    return kernels;
}

bool is_amd() {
#ifdef HAS_X86_KERNELS
    return __builtin_cpu_is("amd");
#else
    return false;
#endif
}

}  // namespace

const Kernels& find_kernels(const std::string& name) {
    const auto all = kernels_for_this_cpu();
    const auto found = std::find_if(all.begin(), all.end(), [&](auto* kernels) { return kernels->name == name; });
    require(found != all.end(), "this CPU has no such kernel");
    return **found;
}

PYBIND11_MODULE(_cpu, module) {
    module.def("instruction_sets", [] {
        std::vector<std::pair<std::string, bool>> sets;
        for (const auto* kernels : kernels_for_this_cpu()) sets.emplace_back(kernels->name, kernels->takes_bf16);
        return sets;
    });
    module.def("is_amd", is_amd);
    bind_attention(module);
    bind_dropout(module);
    bind_norm(module);
    bind_gemm(module);
}
