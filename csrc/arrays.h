// NumPy arrays at the boundary. They are checked and never converted, so nothing is copied unseen.
#pragma once

#include <pybind11/numpy.h>

#include <string>

#include "require.h"

namespace py = pybind11;

template <class T>
using Array = py::array_t<T, py::array::c_style>;
