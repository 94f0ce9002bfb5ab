// LayerNorm and RMSNorm in fp32, a row at a time. The backward pass finds the moments again, so only the input is kept.
#pragma once

#include "simd.h"

namespace {

struct Moments {
    float mean, rstd;  // rstd is 1 over the standard deviation
};

inline Moments moments_of(const Scalar* row, const Norm& norm) {
    const int64_t width = norm.width;
    Floats sums{}, squares{};
    if (norm.subtracts_mean)
        for (int64_t i = 0; i < width; i += LANES) sums += load(row + i, width - i);
    const float mean = reduce_sum(sums) / width;
    for (int64_t i = 0; i < width; i += LANES) {
        const Floats centred = lanes_below(i, width) ? load(row + i, width - i) - mean : Floats{};
        squares += centred * centred;
    }
    return {mean, 1 / std::sqrt(reduce_sum(squares) / width + norm.epsilon)};
}

void layer_norm(const Norm& norm, int64_t first, int64_t end, float* column_sums) {
    const int64_t width = norm.width;
    const Scalar *weight = typed(norm.weight).data, *bias = typed(norm.bias).data;
    float *grad_weight = column_sums, *grad_bias = grad_weight ? grad_weight + width : nullptr;
    for (int64_t row = first; row < end; ++row) {
        const Scalar *in = typed(norm.in).at(row), *grad_out = typed(norm.grad_out).from(row).data;
        Scalar* out = typed(norm.out).at(row);
        const Moments moments = moments_of(in, norm);
        const auto at = [&](const auto* from, int64_t i) { return load(from + i, width - i); };
        const auto normalised = [&](int64_t i) { return (at(in, i) - moments.mean) * moments.rstd; };
        if (!grad_out) {
            for (int64_t i = 0; i < width; i += LANES)
                store(out + i, normalised(i) * at(weight, i) + (bias ? at(bias, i) : Floats{}), width - i);
            continue;
        }
        Floats sums{}, products{};
        for (int64_t i = 0; i < width; i += LANES) {
            const Floats dy = at(grad_out, i), product = dy * normalised(i);
            sums += dy * at(weight, i);
            products += product * at(weight, i);
            store(grad_weight + i, at(grad_weight, i) + product, width - i);
            store(grad_bias + i, at(grad_bias, i) + dy, width - i);
        }
        const float mean = norm.subtracts_mean ? reduce_sum(sums) / width : 0, slope = reduce_sum(products) / width;
        for (int64_t i = 0; i < width; i += LANES)
            store(out + i, (at(grad_out, i) * at(weight, i) - mean - normalised(i) * slope) * moments.rstd, width - i);
    }
}

}  // namespace
