import torch
from hypothesis import given
from hypothesis import strategies as st

from megabpdec_kernels.attention.reference import Packing, reference_attention
from megabpdec_kernels.attention.torch_attention import torch_attention
from megabpdec_kernels.dropout import Noise

sequences = st.integers(0, 9).flatmap(
    lambda keys: st.tuples(st.just(keys), st.lists(st.integers(0, keys), max_size=6).map(sorted))
)


@given(
    st.lists(sequences, min_size=1, max_size=4),
    st.sampled_from([0, 0.3]),
    st.sampled_from([torch.float32, torch.float64]),
)
def test_it_matches_the_reference(cases, rate, dtype):
    torch.manual_seed(0)
    key_offsets, query_offsets = (
        torch.tensor([0, *sizes]).cumsum(0).int() for sizes in ([keys for keys, _ in cases], [len(q) for _, q in cases])
    )
    limits = torch.tensor([limit for _, limits in cases for limit in limits], dtype=torch.int32)
    packing = Packing(query_offsets, key_offsets, limits, 6, 9)
    inputs = [torch.randn(n, 2, 8, dtype=dtype, requires_grad=True) for n in (len(limits), *[key_offsets[-1]] * 2)]
    token_keys, site_keys = (torch.randint(-(2**31), 2**31, shape).int() | 1 for shape in [(len(limits),), (2, 9)])
    noise, upstream = Noise(rate, token_keys, site_keys) if rate else None, torch.randn_like(inputs[0])

    def with_gradients(attend):
        out = attend(*inputs, packing, noise)
        return out, *torch.autograd.grad(out, inputs, upstream)

    results = with_gradients(torch_attention)
    torch.testing.assert_close(results, with_gradients(reference_attention))
    assert not results[0][limits == 0].any()
