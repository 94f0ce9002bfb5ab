// Python bindings for datasets, packing and sampling.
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

// Keeps alive the NumPy arrays whose memory `dataset` borrows.
struct Dataset {
    py::object owner;
    DatasetView dataset;

    Dataset(py::array tokens, Array<int32_t> lengths, Array<int64_t> pointers, Array<int64_t> boundaries,
            int64_t first_document, int64_t end_document, std::optional<uint64_t> spread_seed)
        : owner(py::make_tuple(tokens, lengths, pointers, boundaries)),
          dataset{{tokens.data(), tokens.size(), tokens.itemsize(), tokens.dtype().kind() == 'i'},
                  view(lengths),
                  view(pointers),
                  view(boundaries),
                  {boundaries.size() - 1, first_document, end_document, {}}} {
        require(0 <= first_document && first_document <= end_document && end_document <= dataset.split.documents,
                "need a range of the dataset's documents");
        if (spread_seed) dataset.split.draws.emplace(*spread_seed, 0, Purpose::split);
    }

    py::array index(const SampleFormat& format, const std::optional<PairFormat>& pairs) const {
        auto starts = without_gil([&] {
            return pairs ? PairReader(dataset, format, *pairs).index() : SampleReader(dataset, format).index();
        });
        return to_array(std::move(starts)).reshape({-1, 2});
    }
};

// The datasets of a blend, each with its sample index, so that one call reads from them all.
struct BlendReader {
    std::vector<Dataset> datasets;
    std::vector<Array<int64_t>> indices;
    SampleFormat format;
    std::optional<PairFormat> pairs;

    // `bounds` has two token offsets for each sample, to which running text is cut.
    // A damaged dataset raises ValueError(cause, the dataset's number).
    py::tuple read(Array<int64_t> sources, Array<int64_t> samples, Array<int64_t> bounds, Array<int64_t> seeds) const {
        require(datasets.size() == indices.size(), "need an index for each dataset");
        require(sources.size() == samples.size() && seeds.size() == samples.size() &&
                    bounds.size() == 2 * samples.size(),
                "need a source, bounds and a seed for each sample");
        const int64_t count = samples.size(), *owners = sources.data(), *numbers = samples.data();
        Array<int32_t> ids({count, format.length}), positions({count, format.length});
        Array<int32_t> labels({count, pairs ? pairs->max_pairs : 0});
        int64_t source = 0;
        try {
            py::gil_scoped_release release;
            // Samples lie far apart. Short loops let their cache misses overlap.
            std::vector<SampleRange> ranges(count);
            for (int64_t i = 0; i < count; ++i) {
                ranges[i] = SampleRange::of(numbers[i], view(indices.at(source = owners[i])));
                if (bounds.data()[2 * i] > 0) ranges[i].offset = std::max(ranges[i].offset, bounds.data()[2 * i]);
                ranges[i].end = std::min(ranges[i].end, bounds.data()[2 * i + 1]);
            }
            for (int64_t i = 0, ahead = 0; i < count; ++i) {
                const DatasetView& dataset = datasets[source = owners[i]].dataset;
                if (pairs) {
                    const uint64_t seed = seeds.at(i);
                    const size_t step = 1 + Draws(pairs->seed, seed, Purpose::split).below(0, datasets.size() - 1);
                    const DatasetView& partner = datasets[(source + step) % datasets.size()].dataset;
                    PairReader(dataset, format, *pairs)
                        .read(ranges[i], seed, partner, ids.mutable_data(i), positions.mutable_data(i),
                              labels.mutable_data(i));
                    continue;
                }
                for (; ahead < std::min(count, i + 4); ++ahead)
                    SampleReader(datasets[owners[ahead]].dataset, format).prefetch(ranges[ahead]);
                SampleReader(dataset, format).read(ranges[i], ids.mutable_data(i), positions.mutable_data(i));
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
    Array<int64_t> sources(count), indices(count), epochs(count), bounds({count, py::ssize_t{2}});
    for (py::ssize_t i = 0; i < count; ++i) {
        const SampleLocation found = sampler.locate(samples.data()[i]);
        sources.mutable_data()[i] = found.source, indices.mutable_data()[i] = found.index;
        epochs.mutable_data()[i] = found.epoch;
        bounds.mutable_data()[2 * i] = found.low, bounds.mutable_data()[2 * i + 1] = found.high;
    }
    return py::make_tuple(sources, indices, epochs, bounds);
}

Array<int64_t> assign_objectives(Array<int64_t> samples, const std::vector<uint64_t>& weights, uint64_t block,
                                 uint64_t seed) {
    const std::vector<uint64_t> edges = running_totals(weights);
    Array<int64_t> objectives(samples.size());
    std::transform(samples.data(), samples.data() + samples.size(), objectives.mutable_data(),
                   [&](int64_t sample) { return assign_objective(sample, edges, block, seed); });
    return objectives;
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

PairFormat make_pair_format(bool single_sentences, const std::string& task, double short_share, int64_t max_pairs,
                            uint64_t seed) {
    return {single_sentences, parse<PairTask>(task, {"none", "nsp", "sop"}), short_share, max_pairs, seed};
}

}  // namespace

void bind_data(py::module_& module) {
    using namespace py::literals;
    py::class_<SampleFormat>(module, "SampleFormat")
        .def(py::init<int32_t, int32_t, int32_t, int64_t, int64_t, int64_t, int64_t, bool>(), "cls"_a, "sep"_a, "pad"_a,
             "vocab_size"_a, "length"_a, "usable"_a, "reserved_per_document"_a, "separate_documents"_a);
    py::class_<PairFormat>(module, "PairFormat")
        .def(py::init(&make_pair_format), "single_sentences"_a, "task"_a, "short_share"_a, "max_pairs"_a, "seed"_a);
    py::class_<Dataset>(module, "Dataset")
        .def(py::init<py::array, Array<int32_t>, Array<int64_t>, Array<int64_t>, int64_t, int64_t,
                      std::optional<uint64_t>>(),
             "tokens"_a.noconvert(), "lengths"_a.noconvert(), "pointers"_a.noconvert(), "boundaries"_a.noconvert(),
             "first_document"_a, "end_document"_a, "spread_seed"_a = py::none())
        .def("index", &Dataset::index, "format"_a, "pairs"_a);
    py::class_<BlendReader>(module, "BlendReader")
        .def(py::init<std::vector<Dataset>, std::vector<Array<int64_t>>, SampleFormat, std::optional<PairFormat>>(),
             "datasets"_a, "indices"_a.noconvert(), "format"_a, "pairs"_a)
        .def("read", &BlendReader::read, "sources"_a.noconvert(), "samples"_a.noconvert(), "bounds"_a.noconvert(),
             "seeds"_a.noconvert());
    py::class_<Slice>(module, "Slice").def(py::init<int64_t, int64_t, int64_t, int64_t>());
    py::class_<Shuffle>(module, "Shuffle").def(py::init<int64_t, uint64_t, std::vector<Slice>>());
    py::class_<SourceOrder>(module, "SourceOrder").def(py::init<uint64_t, std::vector<Shuffle>>());
    py::class_<Sampler>(module, "Sampler")
        .def(py::init<std::vector<uint64_t>, std::vector<SourceOrder>, uint64_t>(), "weights"_a, "sources"_a, "seed"_a)
        .def("locate", &locate, "samples"_a.noconvert());
    module.def("turns_taken", [](uint64_t samples, const std::vector<uint64_t>& weights) {
        return turns_taken(samples, running_totals(weights));
    });
    module.def("map_file", &map_file, "descriptor"_a, "size"_a);
    module.def("assign_objectives", &assign_objectives, "samples"_a.noconvert(), "weights"_a, "block"_a, "seed"_a);
}
