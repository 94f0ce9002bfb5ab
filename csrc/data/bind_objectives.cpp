// Python's side of the objectives.
#include <algorithm>
#include <numeric>

#include "bindings.h"
#include "masking.h"

namespace {

Rows as_rows(const Array<int32_t>& ids, const Array<int32_t>& positions, const Array<int64_t>& samples) {
    require(ids.ndim() == 2 && positions.size() == ids.size() && samples.size() == ids.shape(0),
            "need ids and positions as [rows, length], and a sample for each row");
    return {ids.data(), positions.data(), samples.data(), ids.shape(0), ids.shape(1)};
}

// The arguments of Batch.from_arrays. The arrays share the batch's memory, and together keep it.
py::tuple to_python(Batch&& built) {
    const Batch* batch = new Batch(std::move(built));
    const py::capsule owner(batch, [](void* pointer) { delete static_cast<Batch*>(pointer); });
    const auto shared = [&](const auto& field) { return py::array(py::ssize_t(field.size()), field.data(), owner); };
    Array<int32_t> limits({batch->limits.size(), batch->input_ids.size()});
    int32_t* next = limits.mutable_data();
    for (const auto& level : batch->limits) next = std::copy(level.begin(), level.end(), next);
    const py::array masked(py::dtype::of<bool>(), {batch->masked.size()}, batch->masked.data(), owner);
    const py::tuple arrays = py::make_tuple(
        shared(batch->input_ids), shared(batch->positions), shared(batch->token_types), shared(batch->dropout_keys),
        limits, shared(batch->target_rows), shared(batch->target_limits), shared(batch->labels),
        shared(batch->from_decoder), masked, shared(batch->offsets), shared(batch->target_offsets));
    const size_t masks = std::accumulate(batch->masked.begin(), batch->masked.end(), size_t{0});
    return py::make_tuple(arrays, batch->real_tokens, batch->real_targets, masks);
}

py::tuple mask(const Masker& masker, Array<int32_t> ids, Array<int32_t> positions, Array<int64_t> samples,
               Array<int64_t> keys, double rate, int64_t tokens, int64_t targets, int64_t multiple) {
    const Rows rows = as_rows(ids, positions, samples);
    require(keys.size() == rows.count, "need a key for each row");
    return to_python(without_gil([&] { return masker.mask(rows, keys.data(), rate, {tokens, targets, multiple}); }));
}

}  // namespace

void bind_objectives(py::module_& module) {
    using namespace py::literals;
    using Bytes = std::vector<uint8_t>;
    py::enum_<Unit>(module, "Unit")
        .value("token", Unit::token).value("word", Unit::word).value("ngram", Unit::ngram).value("span", Unit::span);
    py::enum_<Hide>(module, "Hide").value("targets", Hide::targets).value("mask", Hide::mask).value("none", Hide::none);
    py::enum_<MixBy>(module, "MixBy")
        .value("token", MixBy::token).value("sequence", MixBy::sequence).value("blend", MixBy::blend);

    py::class_<Vocabulary>(module, "Vocabulary")
        .def(py::init<int32_t, int32_t, Bytes, Bytes, Bytes>(), "mask_id"_a, "pad_id"_a, "is_special"_a, "heads"_a,
             "tails"_a);
    py::class_<Choice>(module, "Choice").def(py::init<Unit, std::vector<double>>(), "unit"_a, "at_most"_a);
    py::class_<Visibility>(module, "Visibility")
        .def(py::init<Hide, std::vector<double>, double, MixBy>(), "hide"_a, "unmask"_a, "mix"_a, "mix_by"_a);
    py::class_<Masker>(module, "Masker")
        .def(py::init<Vocabulary, Choice, double, double, Visibility, uint64_t>(), "vocabulary"_a, "choice"_a,
             "mask_share"_a, "random_share"_a, "visibility"_a, "seed"_a)
        .def("mask", &mask, "ids"_a.noconvert(), "positions"_a.noconvert(), "samples"_a.noconvert(),
             "keys"_a.noconvert(), "rate"_a, "tokens"_a, "targets"_a, "multiple"_a);
}
