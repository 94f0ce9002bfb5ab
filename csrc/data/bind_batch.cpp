// Python's side of the batch, and of sequences that Python has made.
#include <algorithm>
#include <memory>
#include <numeric>

#include "bindings.h"
#include "layout.h"
#include "ordered.h"

namespace {

// Tokens of text, inputs, masks, pairs, and then the targets of each term.
std::vector<int64_t> counts_of(const Batch& batch) {
    const auto labelled = [](const auto& labels) {
        return static_cast<int64_t>(labels.size()) - std::count(labels.begin(), labels.end(), Batch::no_label);
    };
    std::vector<int64_t> counts{batch.text, static_cast<int64_t>(batch.input_ids.size()),
                                std::accumulate(batch.masked.begin(), batch.masked.end(), int64_t{0}),
                                labelled(batch.pair_labels), batch.extras.terms ? 0 : labelled(batch.labels)};
    counts.resize(counts.size() + batch.term);
    for (size_t i = 0; i < batch.terms.size(); ++i) counts.at(4 + batch.terms[i]) += batch.labels[i] != Batch::no_label;
    return counts;
}

// The tensors of Python's Batch, in its order, and the counts. The arrays take over the batch's memory.
py::tuple finish(Batch& built, const Sizes& least, int64_t multiple, int32_t pad, size_t max_length) {
    const std::vector<int64_t> counts = counts_of(built);
    built.fill(least, multiple, pad, max_length);
    const Batch* batch = new Batch(std::move(built));
    const py::capsule owner(batch, [](void* pointer) { delete static_cast<Batch*>(pointer); });
    const auto shared = [&](const auto& field, bool exists = true) -> py::object {
        return exists ? py::object(py::array(py::ssize_t(field.size()), field.data(), owner)) : py::none();
    };
    Array<int32_t> limits({batch->limits.size(), batch->input_ids.size()});
    int32_t* next = limits.mutable_data();
    for (const auto& level : batch->limits) next = std::copy(level.begin(), level.end(), next);
    const py::array masked(py::dtype::of<bool>(), {batch->masked.size()}, batch->masked.data(), owner);
    const auto [has_keys, has_inputs, has_pairs, has_terms] = batch->extras;
    const py::tuple arrays = py::make_tuple(
        shared(batch->input_ids), shared(batch->positions), shared(batch->token_types), shared(batch->dropout_keys),
        limits, shared(batch->target_rows), shared(batch->target_limits), shared(batch->labels),
        shared(batch->from_decoder), masked, shared(batch->offsets), shared(batch->target_offsets),
        shared(batch->key_rows, has_keys), shared(batch->key_offsets, has_keys), shared(batch->target_ids, has_inputs),
        shared(batch->target_positions, has_inputs), shared(batch->target_dropout_keys, has_inputs),
        shared(batch->pair_labels, has_pairs), shared(batch->terms, has_terms));
    return py::make_tuple(arrays, counts);
}

Ids checked(const Array<int32_t>& array, const Context& context, bool are_labels = false) {
    Ids ids(array.data(), array.data() + array.size());
    for (const int32_t id : ids)
        if (!are_labels || id != Batch::no_label) context.vocabulary.check_ids(&id, 1);
    return ids;
}

Sequence placed(uint64_t sample, int slot) { return {nullptr, 0, slot, sample, sample, false, Batch::no_label, {}, {}}; }

void add_masked(Batch& batch, const Context& context, uint64_t sample, int slot, Array<int32_t> inputs,
                Array<int32_t> labels) {
    require(inputs.size() > 0 && labels.size() == inputs.size(), "need a label for each input");
    const Ids written = checked(labels, context, true);
    Sequence sequence = placed(sample, slot);
    sequence.ids = written.data(), sequence.length = written.size(), sequence.inputs = checked(inputs, context);
    for (int position = 0; position < sequence.length; ++position)
        if (written[position] != Batch::no_label) sequence.targets.push_back(position);
    MaskedLayout(context, batch).add(sequence);
}

void add_ordered(Batch& batch, const Context& context, uint64_t sample, int slot, Array<int32_t> inputs,
                 Array<int32_t> labels, Array<int32_t> positions, Array<int32_t> limits) {
    const py::ssize_t count = inputs.size();
    require(labels.size() == count && positions.size() == count && limits.size() == count, "the lengths differ");
    const Ids ids = checked(inputs, context), wanted = checked(labels, context, true);
    std::vector<Token> tokens;
    for (py::ssize_t i = 0; i < count; ++i) tokens.push_back({ids[i], positions.data()[i], limits.data()[i], wanted[i]});
    OrderedLayout(context, batch).add(tokens, placed(sample, slot));
}

void add_continued(Batch& batch, const Context& context, uint64_t sample, int slot, Array<int32_t> source,
                   Array<int32_t> continuation) {
    OrderedLayout layout(context, batch);
    layout.add_continued(checked(source, context), checked(continuation, context), placed(sample, slot));
}

}  // namespace

void bind_batch(py::module_& module) {
    using namespace py::literals;
    py::class_<Sizes>(module, "Sizes").def(py::init<int64_t, int64_t, int64_t>(), "tokens"_a, "keys"_a, "targets"_a);
    py::class_<Extras>(module, "Extras")
        .def(py::init<bool, bool, bool, bool>(), "key_rows"_a, "target_inputs"_a, "pair_labels"_a, "terms"_a);
    py::class_<Batch>(module, "Draft")
        .def(py::init<size_t, Extras, Sizes>(), "levels"_a, "extras"_a, "expected"_a)
        .def_readwrite("term", &Batch::term)
        .def_readwrite("text", &Batch::text)
        .def("add_masked", &add_masked)
        .def("add_ordered", &add_ordered)
        .def("add_continued", &add_continued)
        .def("finish", &finish);
}
