#include "bindings.h"
#include "hash.h"

namespace {

Array<int32_t> site_keys(uint64_t seed, uint64_t site, uint64_t groups, uint64_t places) {
    const Draws draws(seed, site, Purpose::site_key);
    std::vector<int32_t> keys;
    for (uint64_t group = 0; group < groups; ++group)
        for (uint64_t place = 0; place < places; ++place) keys.push_back(draws.dropout_key(group << 32 | place));
    return to_array(std::move(keys));
}

}  // namespace

PYBIND11_MODULE(_native, module) {
    module.def("site_keys", &site_keys, py::arg("seed"), py::arg("site"), py::arg("groups"), py::arg("places"));
    bind_data(module);
    bind_batch(module);
    bind_objectives(module);
}
