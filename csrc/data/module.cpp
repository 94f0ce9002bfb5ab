// megabpdec._native: packing, sampling and the built-in objectives. megabpdec/_native.pyi has its types.
#include "bindings.h"
#include "hash.h"

namespace {

// The dropout seeds of one dropout site: `size` for each of `groups`, such as attention heads.
Array<int32_t> site_seeds(uint64_t seed, uint64_t site, uint64_t groups, uint64_t size) {
    const Draws draws(seed, site, Purpose::site_seed);
    std::vector<int32_t> seeds;
    for (uint64_t group = 0; group < groups; ++group)
        for (uint64_t index = 0; index < size; ++index) seeds.push_back(draws.dropout_seed(group << 32 | index));
    return to_array(std::move(seeds));
}

}  // namespace

PYBIND11_MODULE(_native, module) {
    module.def("site_seeds", &site_seeds, py::arg("seed"), py::arg("site"), py::arg("groups"), py::arg("size"));
    bind_data(module);
    bind_batch(module);
    bind_objectives(module);
}
