// Apart from pybind11, so that files with no bindings compile in a moment.
#pragma once

#include <stdexcept>

// Raises ValueError in Python.
inline void require(bool condition, const char* message) {
    if (!condition) throw std::invalid_argument(message);
}
