// Checks a packed batch, and splits its heads among threads. No two write one element, so results are deterministic.
#pragma once

#include "bindings.h"

namespace {

using Tensor = py::array;  // [rows, heads, head size], with any strides in the first two

struct View {
    char* data;
    int64_t row_bytes, head_bytes, itemsize;
    AnyMatrix at(int64_t row, int64_t head) const {
        return {data + row * row_bytes + head * head_bytes, row_bytes / itemsize};
    }
};

View view_of(const Kernels& kernels, const Tensor& tensor, int64_t rows, int64_t heads, int64_t size) {
    require_dtype(kernels, tensor);
    require(tensor.ndim() == 3 && tensor.shape(0) == rows && tensor.shape(1) == heads && tensor.shape(2) == size,
            "a tensor's shape disagrees with the offsets or with the queries");
    require(size == 1 || rows == 0 || tensor.strides(2) == tensor.itemsize(), "each head must be contiguous");
    return {static_cast<char*>(const_cast<void*>(tensor.data())), tensor.strides(0), tensor.strides(1),
            tensor.itemsize()};
}

void check_window(const KeyRanges& ranges, int64_t queries) {
    for (int64_t query = 0; query < queries; ++query) {
        const int64_t start = ranges.start(query), row = ranges.row(query);
        require(row >= 0 && row < queries, "a window's order must stay within each sequence");
        require(start >= (query ? ranges.start(query - 1) : 0) && start <= ranges.ends[query],
                "a window's starts must not fall, nor pass its ends");
    }
}

// Query positions, key positions and buckets; the bias as [heads, buckets], and the tables of keys and of queries;
// then for the backward pass the three tables' gradients, as [parts, heads, buckets] or [parts, heads, buckets, size].
using RelativeArrays =
    std::tuple<Array<int32_t>, Array<int32_t>, Array<int32_t>, std::optional<Array<float>>, std::optional<Tensor>,
               std::optional<Tensor>, std::vector<std::optional<Array<float>>>>;

// A batch's relative terms. Its sequences are split into parts, each of which adds to its own gradients of the tables.
class RelativeBatch {
public:
    RelativeBatch(const Kernels& kernels, RelativeArrays& arrays, int64_t queries, int64_t keys, int64_t heads,
                  int64_t size, bool is_backward)
        : heads_(heads), size_(size) {
        auto& [query_positions, key_positions, buckets, bias, key_table, query_table, gradients] = arrays;
        terms_.query_positions = checked_positions(query_positions, queries);
        terms_.key_positions = checked_positions(key_positions, keys);
        require(bias || key_table || query_table, "relative terms need at least one table");
        require((!bias || bias->ndim() == 2) && (!key_table || key_table->ndim() == 3) &&
                    (!query_table || query_table->ndim() == 3),
                "a relative bias must have two dimensions, and the other tables three");
        const int64_t count = bias ? bias->shape(1) : (key_table ? key_table : query_table)->shape(0);
        require((!bias || bias->shape(0) == heads) && (!key_table || has_shape(*key_table, {count, heads, size})) &&
                    (!query_table || has_shape(*query_table, {count, heads, size})),
                "the relative tables must have equally many buckets, and the queries' heads and head size");
        if (bias) terms_.bias = bias->data();
        if (key_table) keys_ = view_of(kernels, *key_table, count, heads, size);
        if (query_table) queries_ = view_of(kernels, *query_table, count, heads, size);
        set_buckets(buckets, count);
        if (!is_backward) return;

        require(gradients.size() == 3, "need an entry for each table's gradient");
        const bool has_table[] = {bias.has_value(), key_table.has_value(), query_table.has_value()};
        for (int i = 0; i < 3; ++i) {
            if (!has_table[i]) continue;
            require(gradients[i] && gradients[i]->ndim() > 0, "need a gradient for each table");
            if (!parts_) parts_ = gradients[i]->shape(0);
            require(parts_ > 0 && (i ? has_shape(*gradients[i], {parts_, heads, count, size})
                                     : has_shape(*gradients[i], {parts_, heads, count})),
                    "a table's gradient has the wrong shape");
            gradients_[i] = gradients[i]->mutable_data();
        }
    }

    int64_t parts() const { return parts_; }  // 0 in the forward pass

    RelativeTerms at(int64_t first_query, int64_t first_key, int64_t head, int64_t part) const {
        RelativeTerms terms = terms_;
        const int64_t first_bucket = (part * heads_ + head) * terms.num_buckets;
        terms.query_positions += first_query, terms.key_positions += first_key;
        if (terms.bias) terms.bias += head * terms.num_buckets;
        if (keys_) terms.keys = keys_->at(0, head);
        if (queries_) terms.queries = queries_->at(0, head);
        if (gradients_[0]) terms.grad_bias = gradients_[0] + first_bucket;
        terms.grad_keys = Matrix<float>{gradients_[1], size_}.from(first_bucket);
        terms.grad_queries = Matrix<float>{gradients_[2], size_}.from(first_bucket);
        return terms;
    }

private:
    static bool has_shape(const py::array& array, std::initializer_list<int64_t> shape) {
        return std::equal(shape.begin(), shape.end(), array.shape(), array.shape() + array.ndim());
    }

    static const int32_t* checked_positions(const Array<int32_t>& positions, int64_t count) {
        require(has_shape(positions, {count}), "need a position for each query and each key");
        const auto fits = [](int32_t position) { return position > -(1 << 30) && position < 1 << 30; };
        require(std::all_of(positions.data(), positions.data() + count, fits), "a position must be within 2^30 of 0");
        return positions.data();
    }

    void set_buckets(const Array<int32_t>& buckets, int64_t count) {
        require(buckets.ndim() == 1 && buckets.size() % 2 == 1, "need a bucket for each distance from -reach to reach");
        const auto fits = [=](int32_t bucket) { return bucket >= 0 && bucket < count; };
        require(std::all_of(buckets.data(), buckets.data() + buckets.size(), fits),
                "a bucket must be a row of the relative tables");
        int32_t high = buckets.size() / 2, low = -high;
        const int32_t* by_distance = buckets.data() + high;
        while (low < high && by_distance[low + 1] == by_distance[low]) ++low;
        while (low < high && by_distance[high - 1] == by_distance[high]) --high;
        terms_.buckets = by_distance, terms_.min_distance = low, terms_.max_distance = high, terms_.num_buckets = count;
    }

    const int64_t heads_, size_;
    RelativeTerms terms_{};
    std::optional<View> keys_, queries_;
    float* gradients_[3] = {};
    int64_t parts_ = 0;
};

// Each part's first sequence, and then the number of sequences. The parts have about equally many queries.
// With `parts` 0, each sequence is a part.
std::vector<int64_t> split_sequences(const int32_t* query_starts, int64_t sequences, int64_t parts) {
    std::vector<int64_t> firsts;
    for (int64_t part = 0; part < (parts ? parts : sequences); ++part) {
        const auto end = query_starts + sequences;
        firsts.push_back(parts ? std::lower_bound(query_starts, end, *end * part / parts) - query_starts : part);
    }
    firsts.push_back(sequences);
    return firsts;
}

// `tensors` are query, key, value and output; for the backward pass, their four gradients follow.
// With a window, `limits` are its ends.
void attend(const std::string& kernel_name, const std::vector<Tensor>& tensors, Array<float> lse,
            Array<int32_t> cu_seqlens_q, Array<int32_t> cu_seqlens_k, std::optional<Array<int32_t>> order,
            std::optional<Array<int32_t>> starts, Array<int32_t> limits,
            std::optional<Array<int32_t>> token_seeds, std::optional<Array<int32_t>> site_seeds, int32_t threshold,
            float dropout_scale, int threads, double softmax_scale, std::optional<RelativeArrays> relative_arrays) {
    const Kernels& kernels = find_kernels(kernel_name);
    require((tensors.size() == 4 || tensors.size() == 8) && tensors[0].ndim() == 3, "need 4 or 8 tensors");
    require(cu_seqlens_q.size() > 0 && cu_seqlens_k.size() == cu_seqlens_q.size(), "the offsets disagree");
    const int64_t sequences = cu_seqlens_q.size() - 1, heads = tensors[0].shape(1), size = tensors[0].shape(2);
    const int32_t *query_starts = cu_seqlens_q.data(), *key_starts = cu_seqlens_k.data(), *all_limits = limits.data();
    const int64_t queries = query_starts[sequences], keys = key_starts[sequences];
    require(query_starts[0] == 0 && key_starts[0] == 0 && std::is_sorted(query_starts, query_starts + sequences + 1) &&
                std::is_sorted(key_starts, key_starts + sequences + 1),
            "offsets must rise from 0");
    require(limits.size() == queries && lse.size() == heads * queries, "need a limit for each query");
    require(!order || (starts && order->size() == queries && starts->size() == queries),
            "a window needs an index and a start for each query");
    require(!token_seeds || (site_seeds && token_seeds->size() == queries && site_seeds->ndim() == 2 &&
                            site_seeds->shape(0) == heads),
            "need a dropout seed for each query, and a row of them for each head");
    const int64_t slots = token_seeds ? site_seeds->shape(1) : INT32_MAX;
    std::vector<KeyRanges> ranges;
    for (int64_t s = 0; s < sequences; ++s) {
        const int32_t *begin = all_limits + query_starts[s], *end = all_limits + query_starts[s + 1];
        const int64_t max_limit = std::min<int64_t>(slots, key_starts[s + 1] - key_starts[s]);
        require(begin == end || (std::is_sorted(begin, end) && *begin >= 0 && end[-1] <= max_limit),
                "limits must not fall, nor pass the sequence's keys");
        const int64_t q = query_starts[s];
        ranges.push_back({order ? order->data() + q : nullptr, order ? starts->data() + q : nullptr, begin, q});
        if (order) check_window(ranges.back(), end - begin);
    }
    std::vector<View> views;
    for (size_t i = 0; i < tensors.size(); ++i)
        views.push_back(view_of(kernels, tensors[i], i % 4 == 1 || i % 4 == 2 ? keys : queries, heads, size));
    const bool is_backward = views.size() == 8;
    float* all_lse = lse.mutable_data();
    const int32_t* by_token = token_seeds ? token_seeds->data() : nullptr;
    const int32_t* by_site = token_seeds ? site_seeds->data() : nullptr;
    // By way of its inverse, so that the usual scale is rounded as 1 / sqrt(size) is in fp32.
    const float scale = 1 / float(1 / softmax_scale);
    require(std::isnormal(scale) && scale > 0, "the softmax scale must be positive and finite");
    std::optional<RelativeBatch> relative;
    if (relative_arrays) relative.emplace(kernels, *relative_arrays, queries, keys, heads, size, is_backward);
    const std::vector<int64_t> firsts = split_sequences(query_starts, sequences, relative ? relative->parts() : 0);

    const auto head_at = [&](int64_t part, int64_t s, int64_t h) {
        const int64_t q = query_starts[s], k = key_starts[s];
        AttentionHead head{query_starts[s + 1] - q, key_starts[s + 1] - k, size,
                           views[0].at(q, h), views[1].at(k, h), views[2].at(k, h), views[3].at(q, h),
                           all_lse + h * queries + q, ranges[s],
                           by_token ? by_token + q : nullptr, by_site ? by_site + h * slots : nullptr,
                           threshold, dropout_scale, scale, {}, {}, {}, {}, {}};
        if (relative) head.relative = relative->at(q, k, h, part);
        if (is_backward) {
            head.grad_query = views[4].at(q, h), head.grad_key = views[5].at(k, h);
            head.grad_value = views[6].at(k, h), head.grad_out = views[7].at(q, h);
        }
        return head;
    };

    // Memory limits the speed of a window, so a thread takes neighbouring heads, which lie on the same pages.
    const int64_t groups = order ? std::min<int64_t>(heads, threads) : heads, parts = firsts.size() - 1;
    py::gil_scoped_release release;
#pragma omp parallel for schedule(dynamic) num_threads(threads)
    for (int64_t task = 0; task < parts * groups; ++task) {
        const int64_t part = task / groups, index = task % groups;
        for (int64_t s = firsts[part]; s < firsts[part + 1]; ++s) {
            std::vector<AttentionHead> group;
            for (int64_t h = index * heads / groups; h < (index + 1) * heads / groups; ++h)
                group.push_back(head_at(part, s, h));
            (is_backward ? kernels.attend_backward : kernels.attend)(group);
        }
    }
}

}  // namespace

inline void bind_attention(py::module_& module) {
    using namespace py::literals;
    module.def("attend", &attend, "kernel"_a, "tensors"_a.noconvert(), "lse"_a.noconvert(),
               "cu_seqlens_q"_a.noconvert(), "cu_seqlens_k"_a.noconvert(), "order"_a.noconvert(),
               "starts"_a.noconvert(), "limits"_a.noconvert(), "token_seeds"_a.noconvert(), "site_seeds"_a.noconvert(),
               "threshold"_a, "dropout_scale"_a, "threads"_a, "softmax_scale"_a, "relative"_a.noconvert());
}
