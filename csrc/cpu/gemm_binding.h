// Checks a matmul, and splits it among threads.
#pragma once

#include "bindings.h"

namespace {

constexpr int64_t MIN_WORK_PER_THREAD = 1 << 20;  // multiplications that are worth waking a thread for

void matmul(const std::string& kernel, py::array left, py::array right, std::optional<py::array> addend, py::array out,
            int threads) {
    const Kernels& kernels = find_kernels(kernel);
    require(left.ndim() == 2 && right.ndim() == 2 && left.size() && right.size(),
            "need two matrices that aren't empty");
    const int64_t rows = left.shape(0), depth = left.shape(1), columns = right.shape(1);
    const Gemm gemm{rows, depth, columns,
                    matrix_of(kernels, left, rows, depth, true), matrix_of(kernels, right, depth, columns, true),
                    addend ? matrix_of(kernels, *addend, rows, columns) : AnyMatrix{},
                    matrix_of(kernels, out, rows, columns)};
    const int partitions = std::clamp<int64_t>(rows * depth * columns / MIN_WORK_PER_THREAD, 1, threads);

    py::gil_scoped_release release;
#pragma omp parallel for num_threads(threads) if (partitions > 1)
    for (int partition = 0; partition < partitions; ++partition) kernels.gemm(gemm, partition, partitions);
}

}  // namespace

inline void bind_gemm(py::module_& module) {
    using namespace py::literals;
    module.def("matmul", &matmul, "kernel"_a, "left"_a.noconvert(), "right"_a.noconvert(), "addend"_a.noconvert(),
               "out"_a.noconvert(), "threads"_a);
}
