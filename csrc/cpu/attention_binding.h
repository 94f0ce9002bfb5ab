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

// `tensors` are query, key, value and output; for the backward pass, their four gradients follow.
// With a window, `limits` are its ends.
void attend(const std::string& kernel_name, const std::vector<Tensor>& tensors, Array<float> lse,
            Array<int32_t> cu_seqlens_q, Array<int32_t> cu_seqlens_k, std::optional<Array<int32_t>> order,
            std::optional<Array<int32_t>> starts, Array<int32_t> limits,
            std::optional<Array<int32_t>> token_seeds, std::optional<Array<int32_t>> site_seeds, int32_t threshold,
            float dropout_scale, int threads) {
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

    const auto head_at = [&](int64_t s, int64_t h) {
        const int64_t q = query_starts[s], k = key_starts[s];
        AttentionHead head{query_starts[s + 1] - q, key_starts[s + 1] - k, size,
                           views[0].at(q, h), views[1].at(k, h), views[2].at(k, h), views[3].at(q, h),
                           all_lse + h * queries + q, ranges[s],
                           by_token ? by_token + q : nullptr, by_site ? by_site + h * slots : nullptr,
                           threshold, dropout_scale, {}, {}, {}, {}};
        if (is_backward) {
            head.grad_query = views[4].at(q, h), head.grad_key = views[5].at(k, h);
            head.grad_value = views[6].at(k, h), head.grad_out = views[7].at(q, h);
        }
        return head;
    };

    // Memory limits the speed of a window, so a thread takes neighbouring heads, which lie on the same pages.
    const int64_t groups = order ? std::min<int64_t>(heads, threads) : heads;
    py::gil_scoped_release release;
#pragma omp parallel for schedule(dynamic) num_threads(threads)
    for (int64_t task = 0; task < sequences * groups; ++task) {
        const int64_t s = task / groups, index = task % groups;
        std::vector<AttentionHead> group;
        for (int64_t h = index * heads / groups; h < (index + 1) * heads / groups; ++h) group.push_back(head_at(s, h));
        (is_backward ? kernels.attend_backward : kernels.attend)(group);
    }
}

}  // namespace

inline void bind_attention(py::module_& module) {
    using namespace py::literals;
    module.def("attend", &attend, "kernel"_a, "tensors"_a.noconvert(), "lse"_a.noconvert(),
               "cu_seqlens_q"_a.noconvert(), "cu_seqlens_k"_a.noconvert(), "order"_a.noconvert(),
               "starts"_a.noconvert(), "limits"_a.noconvert(), "token_seeds"_a.noconvert(), "site_seeds"_a.noconvert(),
               "threshold"_a, "dropout_scale"_a, "threads"_a);
}
