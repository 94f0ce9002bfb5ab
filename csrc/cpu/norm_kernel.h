// LayerNorm in fp32, a row at a time. The backward pass finds the row's moments again, so only the input is kept.
#pragma once

#include "simd.h"

namespace {

struct Moments {
    float mean, scale;  // the scale is 1 over the standard deviation
};

inline Moments moments_of(const Number* row, int64_t width, float epsilon) {
    Floats sums{}, squares{};
    for (int64_t i = 0; i < width; i += LANES) sums += load(row + i, width - i);
    const float mean = sum_of(sums) / width;
    for (int64_t i = 0; i < width; i += LANES) {
        const Floats centred = lanes_below(i, width) ? load(row + i, width - i) - mean : Floats{};
        squares += centred * centred;
    }
    return {mean, 1 / std::sqrt(sum_of(squares) / width + epsilon)};
}

void layer_norm(const Norm& norm, int64_t first, int64_t end, float* column_sums) {
    const int64_t width = norm.width;
    const Number *weight = numbers(norm.weight).data, *bias = numbers(norm.bias).data;
    float *of_weight = column_sums, *of_bias = of_weight ? of_weight + width : nullptr;
    for (int64_t row = first; row < end; ++row) {
        const Number *in = numbers(norm.in).at(row), *gradient = numbers(norm.gradient).from(row).data;
        Number* out = numbers(norm.out).at(row);
        const Moments moments = moments_of(in, width, norm.epsilon);
        const auto at = [&](const auto* from, int64_t i) { return load(from + i, width - i); };
        const auto normalised = [&](int64_t i) { return (at(in, i) - moments.mean) * moments.scale; };
        if (!gradient) {
            for (int64_t i = 0; i < width; i += LANES)
                store(out + i, normalised(i) * at(weight, i) + (bias ? at(bias, i) : Floats{}), width - i);
            continue;
        }
        Floats sums{}, products{};
        for (int64_t i = 0; i < width; i += LANES) {
            const Floats of_out = at(gradient, i), product = of_out * normalised(i);
            sums += of_out * at(weight, i);
            products += product * at(weight, i);
            store(of_weight + i, at(of_weight, i) + product, width - i);
            store(of_bias + i, at(of_bias, i) + of_out, width - i);
        }
        const float mean = sum_of(sums) / width, slope = sum_of(products) / width;
        for (int64_t i = 0; i < width; i += LANES)
            store(out + i, (at(gradient, i) * at(weight, i) - mean - normalised(i) * slope) * moments.scale, width - i);
    }
}

}  // namespace
