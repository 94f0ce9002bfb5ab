// Python's side of rows and sampling.
#include <algorithm>

#include "bindings.h"
#include "rows.h"
#include "sampling.h"

namespace {

template <class T>
Unaligned<T> view(const Array<T>& array) {
    return {static_cast<const py::array&>(array).data(), array.size()};
}

// Keeps the arrays that its reader borrows.
struct Dataset {
    py::object owner;
    RowReader reader;

    Dataset(py::array tokens, Array<int32_t> lengths, Array<int64_t> pointers, Array<int64_t> boundaries,
            Framing framing)
        : owner(py::make_tuple(tokens, lengths, pointers, boundaries)),
          reader({tokens.data(), tokens.size(), tokens.itemsize(), tokens.dtype().kind() == 'i'}, view(lengths),
                 view(pointers), view(boundaries), framing) {}

    py::array index(int64_t first_document, int64_t end_document) const {
        auto starts = without_gil([&] { return reader.index(first_document, end_document); });
        return to_array(std::move(starts)).reshape({-1, 2});
    }
};

// The sources of a blend, each a dataset and its row index, so that one call reads from them all.
struct Sources {
    std::vector<Dataset> datasets;
    std::vector<Array<int64_t>> indices;

    // A ValueError's arguments are the cause and the source.
    py::tuple read(Array<int64_t> sources, Array<int64_t> rows) const {
        require(!datasets.empty() && datasets.size() == indices.size(), "need an index for each dataset");
        require(sources.size() == rows.size(), "need a source for each row");
        const int64_t count = rows.size(), length = datasets[0].reader.length();
        Array<int32_t> ids({count, length}), positions({count, length});
        const int64_t *owners = sources.data(), *numbers = rows.data();
        int64_t source = 0;
        try {
            py::gil_scoped_release release;
            // Rows lie far apart. Short loops let the waits for memory overlap.
            std::vector<Extent> extents(count);
            for (int64_t i = 0; i < count; ++i) {
                source = owners[i];
                require(datasets.at(source).reader.length() == length, "its rows have another length");
                extents[i] = Extent::of(numbers[i], view(indices[source]));
            }
            for (int64_t i = 0, ahead = 0; i < count; ++i) {
                for (; ahead < std::min(count, i + 4); ++ahead) datasets[owners[ahead]].reader.prefetch(extents[ahead]);
                source = owners[i];
                datasets[source].reader.read(extents[i], ids.mutable_data(i), positions.mutable_data(i));
            }
        } catch (const std::invalid_argument& error) {
            PyErr_SetObject(PyExc_ValueError, py::make_tuple(error.what(), source).ptr());
            throw py::error_already_set();
        }
        return py::make_tuple(ids, positions);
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

}  // namespace

void bind_data(py::module_& module) {
    using namespace py::literals;
    py::class_<Framing>(module, "Framing")
        .def(py::init<int32_t, int32_t, int32_t, int64_t, int64_t, bool>(), "cls"_a, "sep"_a, "pad"_a, "vocab_size"_a,
             "length"_a, "separate_documents"_a);
    py::class_<Dataset>(module, "Dataset")
        .def(py::init<py::array, Array<int32_t>, Array<int64_t>, Array<int64_t>, Framing>(), "tokens"_a.noconvert(),
             "lengths"_a.noconvert(), "pointers"_a.noconvert(), "boundaries"_a.noconvert(), "framing"_a)
        .def("index", &Dataset::index, "first_document"_a, "end_document"_a);
    py::class_<Sources>(module, "Sources")
        .def(py::init<std::vector<Dataset>, std::vector<Array<int64_t>>>(), "datasets"_a, "indices"_a.noconvert())
        .def("read", &Sources::read, "sources"_a.noconvert(), "rows"_a.noconvert());
    py::class_<Sampler>(module, "Sampler")
        .def(py::init<std::vector<uint64_t>, std::vector<uint64_t>, uint64_t>(), "weights"_a, "row_counts"_a, "seed"_a)
        .def("locate", &locate, "samples"_a.noconvert());
}
