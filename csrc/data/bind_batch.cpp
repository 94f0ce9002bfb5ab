// Python bindings for building a batch, and for adding a custom objective's sequences to it.
#include <algorithm>
#include <memory>
#include <numeric>
#include <unordered_map>

#include "bindings.h"
#include "masked_layout.h"
#include "ordered_layout.h"

namespace {

// `name` is a literal. Its Python string is made once, and interned so that Python matches it by address.
void set(py::dict& dict, const char* name, py::object value) {
    static std::unordered_map<const char*, py::handle> strings;  // guarded by the GIL
    py::handle& string = strings[name];
    if (!string) string = PyUnicode_InternFromString(name);
    dict[string] = std::move(value);
}

int64_t count_labels(const std::vector<int64_t>& labels) {
    return labels.size() - std::count(labels.begin(), labels.end(), Batch::no_label);
}

// Python's Batch.counts. `term_names` names the count of each objective's targets, then that of the pair task.
py::dict counts(const Batch& batch, const py::tuple& term_names) {
    require(term_names.size() > size_t{batch.has.pair_labels}, "need a name for each term");
    const int64_t targets = count_labels(batch.labels);
    std::vector<int64_t> by_term(term_names.size());
    if (!batch.has.target_terms) by_term[0] = targets;
    for (size_t i = 0; i < batch.target_terms.size(); ++i)
        by_term.at(batch.target_terms[i]) += batch.labels[i] != Batch::no_label;
    if (batch.has.pair_labels) by_term.back() = count_labels(batch.pair_labels);

    py::dict result;
    set(result, "tokens", py::int_(batch.dataset_tokens));
    set(result, "inputs", py::int_(batch.input_ids.size()));
    set(result, "targets", py::int_(targets));
    set(result, "masks", py::int_(std::accumulate(batch.masked.begin(), batch.masked.end(), int64_t{0})));
    for (size_t term = 0; term < by_term.size(); ++term) result[term_names[term]] = by_term[term];
    return result;
}

// Pads the batch, and returns its arrays under the names of Python's Batch. They take over the batch's memory.
py::dict finish(Batch& built, const Sizes& min_sizes, int64_t multiple, int32_t pad_id, size_t max_seqlen) {
    built.pad(min_sizes, multiple, pad_id, max_seqlen);
    const Batch* batch = new Batch(std::move(built));
    const py::capsule owner(batch, [](void* pointer) { delete static_cast<Batch*>(pointer); });
    py::dict arrays;
    const auto share = [&](const char* name, const auto& field) {
        set(arrays, name, py::array(py::ssize_t(field.size()), field.data(), owner));
    };
    Array<int32_t> key_limits({batch->key_limits.size(), batch->input_ids.size()});
    int32_t* next = key_limits.mutable_data();
    for (const auto& level : batch->key_limits) next = std::copy(level.begin(), level.end(), next);
    set(arrays, "key_limits", key_limits);
    set(arrays, "masked", py::array(py::dtype::of<bool>(), {batch->masked.size()}, batch->masked.data(), owner));
    share("input_ids", batch->input_ids);
    share("positions", batch->positions);
    share("token_types", batch->token_types);
    share("dropout_seeds", batch->dropout_seeds);
    share("target_indices", batch->target_indices);
    share("target_key_limits", batch->target_key_limits);
    share("labels", batch->labels);
    share("from_decoder", batch->from_decoder);
    share("cu_seqlens", batch->cu_seqlens);
    share("target_cu_seqlens", batch->target_cu_seqlens);
    if (batch->has.key_indices) {
        share("key_indices", batch->key_indices);
        share("key_cu_seqlens", batch->key_cu_seqlens);
    }
    if (batch->has.target_inputs) {
        share("target_ids", batch->target_ids);
        share("target_positions", batch->target_positions);
        share("target_dropout_seeds", batch->target_dropout_seeds);
    }
    if (batch->has.pair_labels) share("pair_labels", batch->pair_labels);
    if (batch->has.target_terms) share("target_terms", batch->target_terms);
    return arrays;
}

Ids checked(const Array<int32_t>& array, const Context& context, bool are_labels = false) {
    Ids ids(array.data(), array.data() + array.size());
    for (const int32_t id : ids)
        if (!are_labels || id != Batch::no_label) context.vocabulary.check_ids(&id, 1);
    return ids;
}

// A sequence with no ids yet, which only says where its random draws come from.
Sequence sequence_at(uint64_t sample, int slot) {
    return {nullptr, 0, slot, sample, sample, false, Batch::no_label, {}, {}};
}

void add_masked(Batch& batch, const Context& context, uint64_t sample, int slot, Array<int32_t> inputs,
                Array<int32_t> labels) {
    require(inputs.size() > 0 && labels.size() == inputs.size(), "need a label for each input");
    const Ids label_ids = checked(labels, context, true);
    Sequence sequence = sequence_at(sample, slot);
    sequence.ids = label_ids.data(), sequence.length = label_ids.size(), sequence.inputs = checked(inputs, context);
    for (int position = 0; position < sequence.length; ++position)
        if (label_ids[position] != Batch::no_label) sequence.targets.push_back(position);
    MaskedLayout(context, batch).add(sequence);
}

void add_ordered(Batch& batch, const Context& context, uint64_t sample, int slot, Array<int32_t> inputs,
                 Array<int32_t> labels, Array<int32_t> positions, Array<int32_t> key_limits) {
    const py::ssize_t count = inputs.size();
    require(labels.size() == count && positions.size() == count && key_limits.size() == count, "the lengths differ");
    const Ids ids = checked(inputs, context), label_ids = checked(labels, context, true);
    std::vector<Token> tokens;
    for (py::ssize_t i = 0; i < count; ++i)
        tokens.push_back({ids[i], positions.data()[i], key_limits.data()[i], label_ids[i]});
    OrderedLayout(context, batch).add(tokens, sequence_at(sample, slot));
}

void add_continued(Batch& batch, const Context& context, uint64_t sample, int slot, Array<int32_t> source,
                   Array<int32_t> continuation) {
    OrderedLayout layout(context, batch);
    layout.add_continued(checked(source, context), checked(continuation, context), sequence_at(sample, slot));
}

}  // namespace

void bind_batch(py::module_& module) {
    using namespace py::literals;
    py::class_<Sizes>(module, "Sizes").def(py::init<int64_t, int64_t, int64_t>(), "tokens"_a, "keys"_a, "targets"_a);
    py::class_<OptionalFields>(module, "OptionalFields")
        .def(py::init<bool, bool, bool, bool>(), "key_indices"_a, "target_inputs"_a, "pair_labels"_a,
             "target_terms"_a);
    py::class_<Batch>(module, "BatchBuffer")
        .def(py::init<size_t, OptionalFields, Sizes>(), "levels"_a, "has"_a, "expected"_a)
        .def_readwrite("term", &Batch::term)
        .def_readwrite("dataset_tokens", &Batch::dataset_tokens)
        .def("add_masked", &add_masked)
        .def("add_ordered", &add_ordered)
        .def("add_continued", &add_continued)
        .def("counts", &counts)
        .def("finish", &finish);
}
