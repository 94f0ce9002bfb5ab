// Dropout in one pass, with no mask in memory. The rule is stated in megabpdec_kernels/dropout.py.
#pragma once

#include <cstdint>

#include "bindings.h"

// The loader picks the widest version that the CPU has.
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__)
#define TARGET_CLONES __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define TARGET_CLONES
#endif

namespace {

inline float scaled(float value, float factor) { return value * factor; }

// In bf16, rounded to the nearest even. A NaN's low bits are 0, so it stays one.
inline int16_t scaled(int16_t value, float factor) {
    uint32_t bits = static_cast<uint32_t>(value) << 16;
    float product;
    std::memcpy(&product, &bits, sizeof bits);
    product *= factor;
    std::memcpy(&bits, &product, sizeof bits);
    return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

template <class T>
TARGET_CLONES void drop_row(const T* __restrict in, T* __restrict out, uint32_t token_seed,
                           const int32_t* __restrict site_seeds, int64_t count, int32_t threshold, float scale) {
    for (int64_t i = 0; i < count; ++i) {
        const auto draw = static_cast<int32_t>(token_seed * static_cast<uint32_t>(site_seeds[i]));
        out[i] = scaled(in[i], draw >= threshold ? scale : 0.0f);
    }
}

template <class T>
void dropout(Array<T> in, Array<T> out, Array<int32_t> token_seeds, Array<int32_t> site_seeds,
             int32_t threshold, float scale, int threads) {
    require(in.ndim() == 3 && site_seeds.ndim() == 2, "need [groups, tokens, places] and [groups, places]");
    const int64_t groups = in.shape(0), tokens = in.shape(1), places = in.shape(2), stride = site_seeds.shape(1);
    require(out.size() == in.size() && token_seeds.size() == tokens, "sizes disagree");
    require(site_seeds.shape(0) == groups && stride >= places, "too few site seeds");
    const T* source = in.data();
    T* target = out.mutable_data();
    const int32_t *by_token = token_seeds.data(), *by_site = site_seeds.data();

    py::gil_scoped_release release;
#pragma omp parallel for collapse(2) num_threads(threads)
    for (int64_t group = 0; group < groups; ++group) {
        for (int64_t token = 0; token < tokens; ++token) {
            const int64_t at = (group * tokens + token) * places;
            drop_row(source + at, target + at, by_token[token], by_site + group * stride, places, threshold, scale);
        }
    }
}

template <class T>
void bind_for(py::module_& module) {
    module.def("dropout", &dropout<T>, py::arg("values").noconvert(), py::arg("out").noconvert(),
               py::arg("token_seeds").noconvert(), py::arg("site_seeds").noconvert(), py::arg("threshold"),
               py::arg("scale"), py::arg("threads"));
}

}  // namespace

inline void bind_dropout(py::module_& module) {
    bind_for<float>(module);
    bind_for<int16_t>(module);
}
