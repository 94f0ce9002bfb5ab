#include "bindings.h"

PYBIND11_MODULE(_cpu, module) {
    bind_attention(module);
    bind_dropout(module);
}
