// What the bindings share. They are headers, since each file that includes pybind11 takes ten seconds to compile.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <optional>

#include "arrays.h"
#include "kernels.h"

const Kernels& find_kernels(const std::string& name);

// NumPy has no bf16, so those numbers come as int16.
inline void require_dtype(const Kernels& kernels, const py::array& array) {
    const bool fits = kernels.takes_bf16 ? py::isinstance<py::array_t<int16_t, 0>>(array)
                                         : py::isinstance<py::array_t<float, 0>>(array);
    require(fits, "a tensor's type is not the kernel's");
}

// Views an array as a matrix. It must be row-major, except that a GEMM's operand may be column-major.
inline AnyMatrix matrix_of(const Kernels& kernels, const py::array& array, int64_t rows, int64_t columns,
                           bool is_operand = false) {
    require_dtype(kernels, array);
    require(array.ndim() == 2 && array.shape(0) == rows && array.shape(1) == columns, "the matrices' shapes disagree");
    const AnyMatrix matrix{const_cast<void*>(array.data()), rows == 1 ? 1 : array.strides(0) / array.itemsize(),
                           columns == 1 ? 1 : array.strides(1) / array.itemsize()};
    require(matrix.column_stride == 1 || (is_operand && matrix.row_stride == 1), "a matrix is not contiguous");
    return matrix;
}
