// Python's side of rows and sampling.
#include <sys/mman.h>

#include <algorithm>
#include <optional>

#include "bindings.h"
#include "pairs.h"
#include "sampling.h"

namespace {

template <class T>
Unaligned<T> view(const Array<T>& array) {
    return {static_cast<const py::array&>(array).data(), array.size()};
}

// Keeps the arrays that its text borrows.
struct Dataset {
    py::object owner;
    Text text;

    Dataset(py::array tokens, Array<int32_t> lengths, Array<int64_t> pointers, Array<int64_t> boundaries,
            int64_t first_document, int64_t end_document, std::optional<uint64_t> spread_seed)
        : owner(py::make_tuple(tokens, lengths, pointers, boundaries)),
          text{{tokens.data(), tokens.size(), tokens.itemsize(), tokens.dtype().kind() == 'i'},
               view(lengths), view(pointers), view(boundaries), {boundaries.size() - 1, first_document, end_document, {}}} {
        require(0 <= first_document && first_document <= end_document && end_document <= text.split.documents,
                "need a range of the dataset's documents");
        if (spread_seed) text.split.draws.emplace(*spread_seed, 0, Purpose::split);
    }

    py::array index(const Framing& framing, const std::optional<Pairing>& pairing) const {
        auto starts = without_gil(
            [&] { return pairing ? PairReader(text, framing, *pairing).index() : RowReader(text, framing).index(); });
        return to_array(std::move(starts)).reshape({-1, 2});
    }
};

// The sources of a blend, each a dataset and its row index, so that one call reads from them all.
struct Sources {
    std::vector<Dataset> datasets;
    std::vector<Array<int64_t>> indices;
    Framing framing;
    std::optional<Pairing> pairing;

    // A ValueError's arguments are the cause and the source.
    py::tuple read(Array<int64_t> sources, Array<int64_t> rows, Array<int64_t> keys) const {
        require(datasets.size() == indices.size(), "need an index for each dataset");
        require(sources.size() == rows.size() && keys.size() == rows.size(), "need a source and a key for each row");
        const int64_t count = rows.size(), *owners = sources.data(), *numbers = rows.data();
        Array<int32_t> ids({count, framing.length}), positions({count, framing.length});
        Array<int32_t> labels({count, pairing ? pairing->most : 0});
        int64_t source = 0;
        try {
            py::gil_scoped_release release;
            // Rows lie far apart. Short loops let the waits for memory overlap.
            std::vector<Extent> extents(count);
            for (int64_t i = 0; i < count; ++i) extents[i] = Extent::of(numbers[i], view(indices.at(source = owners[i])));
            for (int64_t i = 0, ahead = 0; i < count; ++i) {
                const Text& text = datasets[source = owners[i]].text;
                if (pairing) {
                    const uint64_t key = keys.at(i);
                    const size_t step = 1 + Draws(pairing->seed, key, Purpose::split).below(0, datasets.size() - 1);
                    const Text& partner = datasets[(source + step) % datasets.size()].text;
                    PairReader(text, framing, *pairing)
                        .read(extents[i], key, partner, ids.mutable_data(i), positions.mutable_data(i), labels.mutable_data(i));
                    continue;
                }
                for (; ahead < std::min(count, i + 4); ++ahead)
                    RowReader(datasets[owners[ahead]].text, framing).prefetch(extents[ahead]);
                RowReader(text, framing).read(extents[i], ids.mutable_data(i), positions.mutable_data(i));
            }
        } catch (const std::invalid_argument& error) {
            PyErr_SetObject(PyExc_ValueError, py::make_tuple(error.what(), source).ptr());
            throw py::error_already_set();
        }
        return py::make_tuple(ids, positions, labels);
    }
};

py::tuple locate(const Sampler& sampler, Array<int64_t> samples) {
    const py::ssize_t count = samples.size();
    Array<int64_t> sources(count), rows(count), epochs(count);
    for (py::ssize_t i = 0; i < count; ++i) {
        const Place place = sampler.locate(samples.data()[i]);
        sources.mutable_data()[i] = place.source, rows.mutable_data()[i] = place.row;
        epochs.mutable_data()[i] = place.epoch;
    }
    return py::make_tuple(sources, rows, epochs);
}

Array<int64_t> deal_all(Array<int64_t> samples, const std::vector<uint64_t>& weights, uint64_t block, uint64_t seed) {
    const std::vector<uint64_t> edges = running_totals(weights);
    Array<int64_t> takers(samples.size());
    std::transform(samples.data(), samples.data() + samples.size(), takers.mutable_data(),
                   [&](int64_t sample) { return deal(sample, edges, block, seed); });
    return takers;
}

// Python's mmap keeps a descriptor open for each map, and a glob of shards would run out of them.
py::array map_file(int descriptor, py::ssize_t size) {
    void* data = mmap(nullptr, size, PROT_READ, MAP_SHARED, descriptor, 0);
    if (data == MAP_FAILED) {
        PyErr_SetFromErrno(PyExc_OSError);
        throw py::error_already_set();
    }
    using Mapping = std::pair<void*, size_t>;
    py::capsule owner(new Mapping(data, size), [](void* pointer) {
        const auto* mapping = static_cast<Mapping*>(pointer);
        munmap(mapping->first, mapping->second);
        delete mapping;
    });
    Array<uint8_t> bytes(size, static_cast<const uint8_t*>(data), owner);
    bytes.attr("setflags")(py::arg("write") = false);
    return bytes;
}

}  // namespace

void bind_data(py::module_& module) {
    using namespace py::literals;
    py::class_<Framing>(module, "Framing")
        .def(py::init<int32_t, int32_t, int32_t, int64_t, int64_t, int64_t, int64_t, bool>(), "cls"_a, "sep"_a, "pad"_a,
             "vocab_size"_a, "length"_a, "usable"_a, "spare"_a, "separate_documents"_a);
    py::enum_<PairTask>(module, "PairTask")
        .value("none", PairTask::none).value("nsp", PairTask::nsp).value("sop", PairTask::sop);
    py::class_<Pairing>(module, "Pairing")
        .def(py::init<bool, PairTask, double, int64_t, uint64_t>(), "single_sentences"_a, "task"_a, "short_share"_a,
             "most"_a, "seed"_a);
    py::class_<Dataset>(module, "Dataset")
        .def(py::init<py::array, Array<int32_t>, Array<int64_t>, Array<int64_t>, int64_t, int64_t,
                      std::optional<uint64_t>>(),
             "tokens"_a.noconvert(), "lengths"_a.noconvert(), "pointers"_a.noconvert(), "boundaries"_a.noconvert(),
             "first_document"_a, "end_document"_a, "spread_seed"_a = py::none())
        .def("index", &Dataset::index, "framing"_a, "pairing"_a);
    py::class_<Sources>(module, "Sources")
        .def(py::init<std::vector<Dataset>, std::vector<Array<int64_t>>, Framing, std::optional<Pairing>>(),
             "datasets"_a, "indices"_a.noconvert(), "framing"_a, "pairing"_a)
        .def("read", &Sources::read, "sources"_a.noconvert(), "rows"_a.noconvert(), "keys"_a.noconvert());
    py::class_<Sampler>(module, "Sampler")
        .def(py::init<std::vector<uint64_t>, std::vector<uint64_t>, uint64_t>(), "weights"_a, "row_counts"_a, "seed"_a)
        .def("locate", &locate, "samples"_a.noconvert());
    module.def("map_file", &map_file, "descriptor"_a, "size"_a);
    module.def("deal", &deal_all, "samples"_a.noconvert(), "weights"_a, "block"_a, "seed"_a);
}
