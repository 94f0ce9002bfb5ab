from itertools import cycle

import pytest
import torch

from megabpdec_kernels.attention.check import TABLES
from megabpdec_kernels.attention.fused.offline import Variant, measure
from megabpdec_kernels.attention.fused.tiles import WIDTHS, Tiling
from tests.jobs import rare
from tests.kernels.triton_compiler import compilers, count_kernels_for_varied_batches

# An A100 has 163 KB, but shares its tiles with the consumer cards.
SHARED_KB = {80: 99, 86: 99, 89: 99, 90: 227, 100: 227}
MAX_RELATIVE_SPILL = 64  # bytes for each thread


@pytest.fixture(scope="module")
def compiler():
    with compilers(1) as pool:
        yield pool


def assert_usable(variant, kernels):
    assert tuple(kernels) == Tiling._fields + ("terms_backward",) * bool(variant.terms)
    for name, figures in kernels.items():
        assert figures.shared_bytes <= SHARED_KB[variant.architecture] * 1024, (variant, name)
        assert not figures.serialised, (variant, name)
        on_tensor_cores = bool(figures.tensor_core_opcodes)
        assert on_tensor_cores == (variant.dtype != torch.float32), (variant, name)  # fp32 there would be TF32


def assert_windowed_kernels_spill_nothing(compiler, architecture, dtype, head_size, dropout):
    variant = Variant(architecture, dtype, head_size, dropout, window=True)
    kernels = compiler.submit(measure, variant).result()
    assert_usable(variant, kernels)
    assert [figures.spilled_bytes for figures in kernels.values()] == [0, 0, 0], variant


@pytest.mark.parametrize(
    ("dropout", "window"), [pytest.param(False, False, marks=pytest.mark.slow), (True, False), (False, True)]
)
def test_default_hopper_kernels_use_hgmma_and_spill_nothing(compiler, dropout, window):
    variant = Variant(90, torch.bfloat16, 64, dropout, window)
    kernels = compiler.submit(measure, variant).result()
    assert_usable(variant, kernels)
    for figures in kernels.values():
        assert figures.tensor_core_opcodes == {"HGMMA"}
        assert figures.spilled_bytes == 0
        assert len(figures.loop_instructions) == (1 if window else 2)  # with a mask, and without


@pytest.mark.slow
@pytest.mark.parametrize("architecture", [80, 90, 100])
def test_windowed_kernels_spill_nothing(compiler, architecture):
    """ModernBERT's kernels, and those that need the most registers. tests/cuda has the first on the oldest Triton."""
    for variant in [(torch.bfloat16, 64, False), (torch.float16, 128, True), (torch.float32, 128, True)]:
        assert_windowed_kernels_spill_nothing(compiler, architecture, *variant)


def assert_relative_kernels_hardly_spill(compiler, variant):
    kernels = compiler.submit(measure, variant).result()
    assert_usable(variant, kernels)
    assert max(figures.spilled_bytes for figures in kernels.values()) <= MAX_RELATIVE_SPILL, variant
    assert kernels["terms_backward"].atomic_types == {"integer"}, "the order of sums of floats would change the result"
    assert not any(kernels[name].atomic_types for name in Tiling._fields)


@pytest.mark.parametrize("architecture", [rare(80), pytest.param(90, marks=pytest.mark.slow), rare(100)])
def test_debertas_kernels_hardly_spill(compiler, architecture):
    """tests/cuda has all three on the oldest Triton."""
    assert_relative_kernels_hardly_spill(
        compiler, Variant(architecture, torch.bfloat16, 64, True, terms=("c2p", "p2c"))
    )


@pytest.mark.parametrize("architecture", [rare(80), rare(90), rare(100)])
def test_other_relative_kernels_hardly_spill(compiler, architecture):
    """T5's, and those that need the most registers."""
    for variant in [
        Variant(architecture, torch.bfloat16, 64, True, terms=("bias",)),
        Variant(architecture, torch.float16, 128, True, True, tuple(TABLES)),
        Variant(architecture, torch.float32, 128, True, False, tuple(TABLES)),
    ]:
        assert_relative_kernels_hardly_spill(compiler, variant)


@pytest.mark.parametrize(
    ("radius", "terms"),
    [
        (None, ()),
        pytest.param(3, (), marks=pytest.mark.slow),
        pytest.param(None, ("bias", "p2c"), marks=pytest.mark.slow),
    ],
)
def test_batch_shape_rate_and_alignment_never_recompile(compiler, radius, terms):
    kernels = compiler.submit(count_kernels_for_varied_batches, radius, terms).result()
    assert kernels == len(Tiling._fields) + bool(terms)


@pytest.mark.slow
@pytest.mark.parametrize(
    "variant", [Variant(86, torch.float32, 32, False), Variant(89, torch.float16, 128, True)], ids=str
)
def test_variants_compile_for_consumer_cards(compiler, variant):
    assert_usable(variant, compiler.submit(measure, variant).result())


@pytest.mark.slow
@pytest.mark.parametrize("architecture", [80, 90, 100])
def test_every_entry_of_the_tile_table_compiles(architecture):
    """The two half types share their tiles, so they take turns. Dropout only adds to a kernel."""
    halves = cycle([torch.bfloat16, torch.float16])
    variants = [
        Variant(architecture, dtype, width, True) for width in WIDTHS for dtype in (next(halves), torch.float32)
    ]
    with compilers(2) as pool:
        for variant, kernels in zip(variants, pool.map(measure, variants), strict=True):
            assert_usable(variant, kernels)
