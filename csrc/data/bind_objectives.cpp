// Python bindings for the objectives.
#include "bindings.h"
#include "left_to_right.h"
#include "masking.h"
#include "permutation.h"

namespace {

// Borrows the arrays of Python's Samples, which must outlive the result.
Samples borrow_samples(const py::tuple& samples) {
    const auto field = [&](int index, auto type) {
        require(py::isinstance<Array<decltype(type)>>(samples[index]), "an array of the samples has the wrong type");
        return py::reinterpret_borrow<Array<decltype(type)>>(samples[index]);
    };
    const auto ids = field(0, int32_t{}), positions = field(1, int32_t{}), labels = field(2, int32_t{});
    const auto numbers = field(3, int64_t{}), seeds = field(4, int64_t{});
    require(ids.ndim() == 2 && labels.ndim() == 2 && positions.size() == ids.size(),
            "need arrays of [samples, length]");
    const int64_t count = ids.shape(0), max_pairs = labels.shape(1);
    require(numbers.size() == count && seeds.size() == count && labels.shape(0) == count, "the samples' counts differ");
    return {ids.data(), positions.data(), numbers.data(), seeds.data(), max_pairs ? labels.data() : nullptr,
            count,      ids.shape(1),     max_pairs};
}

template <class Objective>
py::class_<Objective> objective(py::module_& module, const char* name) {
    const auto add = [](const Objective& self, Batch& batch, const Context& context, py::tuple samples, double rate) {
        require(rate >= 0 && rate <= 1, "the rate must be between 0 and 1");
        const Samples borrowed = borrow_samples(samples);
        without_gil([&] { self.add(batch, context, borrowed, rate); });
    };
    return py::class_<Objective>(module, name).def("add", add);
}

TargetUnit make_unit(const std::string& kind, const std::vector<double>& length_cdf) {
    return {parse<Unit>(kind, {"token", "word", "ngram", "span", "window"}), length_cdf};
}

Context make_context(const Vocabulary& vocabulary, uint64_t seed, const std::string& hide,
                     const std::vector<double>& unmask, double mix, const std::string& mix_by) {
    const Visibility visibility{parse<Hide>(hide, {"targets", "mask", "none"}), unmask, mix,
                                parse<MixBy>(mix_by, {"token", "sequence", "blend"})};
    return {vocabulary, visibility, seed};
}

}  // namespace

void bind_objectives(py::module_& module) {
    using namespace py::literals;
    using Bytes = std::vector<uint8_t>;
    using Probabilities = std::vector<double>;
    py::class_<Vocabulary>(module, "Vocabulary")
        .def(py::init<int32_t, int32_t, int32_t, int32_t, Bytes, Bytes, Bytes>(), "mask_id"_a, "pad_id"_a, "cls_id"_a,
             "sep_id"_a, "is_special"_a, "heads"_a, "tails"_a);
    py::class_<TargetUnit>(module, "TargetUnit").def(py::init(&make_unit), "kind"_a, "length_cdf"_a);
    py::class_<Context>(module, "Context")
        .def(py::init(&make_context), "vocabulary"_a, "seed"_a, "hide"_a, "unmask"_a, "mix"_a, "mix_by"_a);

    objective<Masking>(module, "Masking")
        .def(py::init<TargetUnit, double, double>(), "unit"_a, "mask_share"_a, "random_share"_a);
    objective<Permutation>(module, "Permutation").def(py::init<TargetUnit>(), "unit"_a);
    objective<Causal>(module, "Causal").def(py::init<bool, bool>(), "forward"_a, "backward"_a);
    objective<Prefix>(module, "Prefix").def(py::init<double>(), "suffix"_a);
    objective<SpanCorruption>(module, "SpanCorruption")
        .def(py::init<Ids, double>(), "sentinels"_a, "mean_span"_a);
    objective<CausalMasking>(module, "CausalMasking")
        .def(py::init<Ids, int32_t, Probabilities>(), "sentinels"_a, "end_of_span"_a, "span_count_cdf"_a);
}
