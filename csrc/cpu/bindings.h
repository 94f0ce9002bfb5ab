#pragma once

#include <pybind11/pybind11.h>

#include "arrays.h"

void bind_attention(py::module_& module);
void bind_dropout(py::module_& module);
