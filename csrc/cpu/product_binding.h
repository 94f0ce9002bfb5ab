// Checks a matrix product, and shares it among threads.
#pragma once

#include "bindings.h"

namespace {

constexpr int64_t LEAST_SHARE = 1 << 20;  // multiplications that are worth waking a thread for

void multiply(const std::string& kernel, py::array left, py::array right, std::optional<py::array> start, py::array out,
              int threads) {
    const Kernels& kernels = kernels_called(kernel);
    require(left.ndim() == 2 && right.ndim() == 2 && left.size() && right.size(), "need two matrices that aren't empty");
    const int64_t rows = left.shape(0), depth = left.shape(1), columns = right.shape(1);
    const Product product{rows, depth, columns,
                          matrix_of(kernels, left, rows, depth, true), matrix_of(kernels, right, depth, columns, true),
                          start ? matrix_of(kernels, *start, rows, columns) : AnyMatrix{},
                          matrix_of(kernels, out, rows, columns)};
    const int shares = std::clamp<int64_t>(rows * depth * columns / LEAST_SHARE, 1, threads);

    py::gil_scoped_release release;
#pragma omp parallel for num_threads(threads) if (shares > 1)
    for (int share = 0; share < shares; ++share) kernels.multiply(product, share, shares);
}

}  // namespace

inline void bind_product(py::module_& module) {
    using namespace py::literals;
    module.def("multiply", &multiply, "kernel"_a, "left"_a.noconvert(), "right"_a.noconvert(), "start"_a.noconvert(),
               "out"_a.noconvert(), "threads"_a);
}
