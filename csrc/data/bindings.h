#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <vector>

#include "arrays.h"

void bind_data(py::module_& module);
void bind_batch(py::module_& module);
void bind_objectives(py::module_& module);

// Hands a vector's memory to NumPy without a copy.
template <class T>
Array<T> to_array(std::vector<T>&& values) {
    auto* kept = new std::vector<T>(std::move(values));
    py::capsule owner(kept, [](void* pointer) { delete static_cast<std::vector<T>*>(pointer); });
    return Array<T>(static_cast<py::ssize_t>(kept->size()), kept->data(), owner);
}

template <class Work>
auto without_gil(Work work) {
    py::gil_scoped_release release;
    return work();
}
