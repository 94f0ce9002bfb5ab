// Checks a LayerNorm, and shares its rows among threads in runs of a fixed length, so that sums have one order.
#pragma once

#include "bindings.h"

namespace {

constexpr int64_t RUN = 64;

// Going backward, it returns the gradients of the weight and of the bias for each run: [runs, 2, width].
Array<float> layer_norm(const std::string& kernel, py::array in, std::optional<py::array> gradient, py::array out,
                        py::array weight, std::optional<py::array> bias, float epsilon, int threads) {
    const Kernels& kernels = kernels_called(kernel);
    require(kernels.layer_norm, "this kernel has no LayerNorm");
    const int64_t rows = in.shape(0), width = in.shape(1), runs = (rows + RUN - 1) / RUN;
    const Norm norm{width, epsilon, matrix_of(kernels, in, rows, width),
                    gradient ? matrix_of(kernels, *gradient, rows, width) : AnyMatrix{}, matrix_of(kernels, out, rows, width),
                    matrix_of(kernels, weight, 1, width), bias ? matrix_of(kernels, *bias, 1, width) : AnyMatrix{}};
    Array<float> sums({gradient ? runs : 0, int64_t{2}, width});
    const Matrix<float> by_run{gradient ? sums.mutable_data() : nullptr, 2 * width};
    std::fill_n(by_run.data, sums.size(), 0.0f);
    {
        py::gil_scoped_release release;
#pragma omp parallel for num_threads(threads) if (runs > 1)
        for (int64_t run = 0; run < runs; ++run)
            kernels.layer_norm(norm, run * RUN, std::min(rows, (run + 1) * RUN), by_run.from(run).data);
    }
    return sums;
}

}  // namespace

inline void bind_norm(py::module_& module) { module.def("layer_norm", &layer_norm); }
