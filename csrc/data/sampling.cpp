// From a sample's number to a source and a row of it, with no table and no replay.
#include "bindings.h"
#include "hash.h"

namespace {

struct Turn {
    size_t source;
    uint64_t count;  // of that source's earlier samples
};

// Halves the sources again and again, dealing samples to each half as evenly as its weight allows.
// `edges` are the running totals of the weights.
Turn whose_turn(uint64_t sample, const std::vector<uint64_t>& edges) {
    size_t low = 0, high = edges.size() - 1;
    while (high - low > 1) {
        const size_t middle = (low + high) / 2;
        const unsigned __int128 left = edges[middle] - edges[low], total = edges[high] - edges[low];
        const auto dealt_left = [&](uint64_t count) { return uint64_t((count * left + total / 2) / total); };
        const uint64_t before = dealt_left(sample);
        if (dealt_left(sample + 1) > before) {
            high = middle;
            sample = before;
        } else {
            low = middle;
            sample -= before;
        }
    }
    return {low, sample};
}

py::tuple locate_samples(Array<int64_t> samples, const std::vector<uint64_t>& weights,
                         const std::vector<uint64_t>& row_counts, uint64_t seed) {
    require(!weights.empty() && weights.size() == row_counts.size(), "need one weight for each source");
    std::vector<uint64_t> edges{0};
    for (size_t source = 0; source < weights.size(); ++source) {
        require(weights[source] > 0 && row_counts[source] > 0, "every source needs a weight and rows");
        edges.push_back(edges.back() + weights[source]);
    }
    const int64_t* numbers = samples.data();
    std::vector<int64_t> sources(samples.size()), rows(samples.size());
    {
        py::gil_scoped_release release;
        for (size_t i = 0; i < rows.size(); ++i) {
            const auto [source, count] = whose_turn(numbers[i], edges);
            const uint64_t size = row_counts[source], epoch = count / size;
            sources[i] = source;
            rows[i] = shuffled(count % size, size, Draws(seed, mix64(source) + epoch, Purpose::shuffle));
        }
    }
    return py::make_tuple(to_array(std::move(sources)), to_array(std::move(rows)));
}

}  // namespace

void bind_sampling(py::module_& module) {
    module.def("locate_samples", &locate_samples, py::arg("samples").noconvert(), py::arg("weights"),
               py::arg("row_counts"), py::arg("seed"));
}
