// Checks a norm, and splits its rows among threads in chunks of a fixed size, so that results are deterministic.
#pragma once

#include "bindings.h"

namespace {

constexpr int64_t CHUNK_ROWS = 64;

// Going backward, it returns the gradients of the weight and of the bias for each chunk: [chunks, 2, width].
Array<float> layer_norm(const std::string& kernel, py::array in, std::optional<py::array> grad_out, py::array out,
                        py::array weight, std::optional<py::array> bias, float epsilon, bool subtracts_mean,
                        int threads) {
    const Kernels& kernels = find_kernels(kernel);
    require(kernels.layer_norm, "this kernel has no LayerNorm");
    const int64_t rows = in.shape(0), width = in.shape(1), chunks = (rows + CHUNK_ROWS - 1) / CHUNK_ROWS;
    const Norm norm{width,
                    epsilon,
                    subtracts_mean,
                    matrix_of(kernels, in, rows, width),
                    grad_out ? matrix_of(kernels, *grad_out, rows, width) : AnyMatrix{},
                    matrix_of(kernels, out, rows, width),
                    matrix_of(kernels, weight, 1, width),
                    bias ? matrix_of(kernels, *bias, 1, width) : AnyMatrix{}};
    Array<float> sums({grad_out ? chunks : 0, int64_t{2}, width});
    const Matrix<float> by_chunk{grad_out ? sums.mutable_data() : nullptr, 2 * width};
    std::fill_n(by_chunk.data, sums.size(), 0.0f);
    {
        py::gil_scoped_release release;
#pragma omp parallel for num_threads(threads) if (chunks > 1)
        for (int64_t chunk = 0; chunk < chunks; ++chunk)
            kernels.layer_norm(norm, chunk * CHUNK_ROWS, std::min(rows, (chunk + 1) * CHUNK_ROWS),
                               by_chunk.from(chunk).data);
    }
    return sums;
}

}  // namespace

inline void bind_norm(py::module_& module) { module.def("layer_norm", &layer_norm); }
