// Only the bindings include pybind11, so the rest is plain C++ that compiles in a moment.
#pragma once

#include <stdexcept>

// Raises ValueError in Python.
inline void check(bool condition, const char* message) {
    if (!condition) throw std::invalid_argument(message);
}
