#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <string>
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

// A setting's value as an enum. `names` are in the enum's order.
template <class Enum>
Enum parse(const std::string& value, std::initializer_list<const char*> names) {
    const auto found = std::find(names.begin(), names.end(), value);
    require(found != names.end(), "a setting has a value that the extension doesn't know");
    return static_cast<Enum>(found - names.begin());
}

template <class Work>
auto without_gil(Work work) {
    py::gil_scoped_release release;
    return work();
}
