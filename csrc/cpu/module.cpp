#include "attention_binding.h"
#include "dropout_binding.h"
#include "norm_binding.h"
#include "product_binding.h"

namespace {

// Widest first.
std::vector<const Kernels*> kernels_for_this_cpu() {
    std::vector<const Kernels*> kernels;
#ifdef HAS_BF16_KERNELS
    if (__builtin_cpu_supports("avx512bf16")) kernels.push_back(&avx512_bf16_kernels);
#endif
#ifdef HAS_X86_KERNELS
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq")) kernels.push_back(&avx512_kernels);
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) kernels.push_back(&avx2_kernels);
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

const Kernels& kernels_called(const std::string& name) {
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
    bind_product(module);
}
