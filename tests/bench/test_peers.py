"""The peers must do the same job as we do, or a ratio means nothing."""

from dataclasses import replace
from itertools import accumulate

import pytest
import torch

from megabpdec.bench import hf_baseline, kernels
from megabpdec.bench.hf_baseline import HFTrainer, sequences_of
from megabpdec.bench.kernels import AttentionJob
from megabpdec.bench.relative import bench_relative
from megabpdec.bench.training import bench_memory
from megabpdec.bench.window import bench_window
from megabpdec.bench.workload import build_batch, micro_batch_samples
from megabpdec.model.init import shapes
from megabpdec.objectives.preview import unpack_sequences
from megabpdec_kernels.attention import with_window
from megabpdec_kernels.attention.reference import VarlenMetadata, reference_attention

WINDOWED = "model.family=modern model.layers=2 model.window=6"


def integers(values):
    return torch.tensor(list(values), dtype=torch.int32)


def windowed(varlen, radius):
    if radius is None:
        return varlen
    positions = torch.cat([integers(range(length)) for length in varlen.cu_seqlens_q.diff()])
    return with_window(varlen, positions, positions, radius)


def test_the_peer_trains_on_our_sequences_and_counts_only_real_tokens(workload):
    run = workload.run("optimizer.warmup=0", "data.seq_len=256")
    ours = build_batch(run, run.samples(1))
    texts = [
        [token if label < 0 else label for token, label in zip(one["input_ids"], one["labels"], strict=True)]
        for one in unpack_sequences(ours)
    ]
    sequences = sequences_of(run, run.samples(1))
    assert [sequence.tolist() for sequence in sequences] == texts and len(texts) > 8

    peer = HFTrainer(replace(workload, peer_batch=3), run)
    batch, seen = peer.collate(sequences), []
    assert batch["attention_mask"].sum(1).tolist() == list(map(len, texts))
    assert (batch["labels"][~batch["attention_mask"]] == -100).all()
    before = peer.loss(batch).item()
    hook = peer.model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: seen.append(ids[0].shape))
    counts = peer.step(1)
    hook.remove()
    assert counts == {"tokens": ours.counts["tokens"], "slots": sum(shape.numel() for shape in seen)}
    assert max(rows for rows, _ in seen) == 3
    for step in range(2, 6):
        peer.step(step)
    assert peer.loss(batch).item() < before - 0.2


def test_synthetic_text_fills_samples_so_that_the_peer_needs_no_mask(workload, manual):
    settings = ["data.train=null", f"data.tokenizer={manual}/tokenizer", "data.format=full-sentences"]
    workload = replace(workload, overrides=workload.overrides + settings)
    run = workload.run()
    batch = HFTrainer(workload, run).collate(sequences_of(run, range(500)))
    assert batch["input_ids"].shape == (500, 96) and "attention_mask" not in batch


@pytest.mark.parametrize(
    ("settings", "how"),
    [
        (WINDOWED, "SDPA, sparse prediction"),
        ("model.family=megatron", "eager"),
        ("model.family=eurobert model.kv_heads=1", "SDPA"),
        ("model.family=ultrabert model.layers=3 model.window=8", "SDPA"),
        ("model.family=albert model.layers=2 model.embedding_size=16", "SDPA"),
        ("model.family=deberta model.layers=2", "eager"),
        ("model.family=electra model.embedding_size=16", "SDPA"),
        ("model.family=mpnet data.train=null", "eager"),
    ],
)
def test_the_peer_has_our_encoder_and_the_first_attention_that_runs(workload, monkeypatch, settings, how):
    monkeypatch.setattr(hf_baseline, "window_kernels", lambda device: ["paper_and_pencil"])
    workload = replace(workload, overrides=[*workload.overrides, *settings.split()])
    run = workload.run()
    peer = HFTrainer(workload, run)
    weights = sum(shape.numel() for shape in shapes(run.architecture.encoder_only()).values())
    assert peer.how == how and sum(weight.numel() for weight in peer.model.parameters()) == weights
    if run.architecture.window:
        is_local = [kind == "sliding_attention" for kind in peer.model.config.layer_types]
        assert is_local == list(map(run.architecture.is_local, range(run.architecture.layers)))
    assert peer.step(1)["tokens"] > 0


@pytest.mark.parametrize("family", ["deberta", "modern"])
def test_the_sparse_peer_has_the_same_loss_and_gradients_from_only_the_targets_logits(workload, family):
    run, results, rows = workload.run(f"model.family={family}"), [], []
    for sparse in (False, True):
        torch.manual_seed(0)
        peer = HFTrainer(workload, run, sparse=sparse)
        batch = peer.collate(sequences_of(run, run.samples(1)))
        peer.model.get_output_embeddings().register_forward_hook(lambda _, __, out: rows.append(out[..., 0].numel()))
        loss = peer.loss(batch)
        results.append([loss, *torch.autograd.grad(loss, list(peer.model.parameters()))])
    torch.testing.assert_close(*results)
    assert rows[1] == (batch["labels"] >= 0).sum() and peer.how.endswith("sparse prediction")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ("objective.kind=rtd", "can't train by replaced-token detection"),
        (
            "model.family=t5 decoder.kind=cross objective.kind=prefix data.format=full-sentences",
            "no masked LM of type t5",
        ),
    ],
)
def test_a_model_that_transformers_cannot_pretrain_is_measured_alone(workload, settings, cause):
    ours, *peers = bench_memory(replace(workload, overrides=[*workload.overrides, *settings.split()]))
    assert ours["peak_mb"] > 0 and all(peer["status"] == "unavailable" and cause in peer["cause"] for peer in peers)


@pytest.mark.slow
def test_the_compiled_peer_compiles_its_attention_and_its_loss(workload):
    graphs = []
    with torch.compiler.set_stance(force_backend=lambda graph, _: graphs.append(graph.code) or graph.forward):
        HFTrainer(workload, workload.run(*WINDOWED.split()), compiled=True).step(1)
    torch.compiler.reset()
    assert "scaled_dot_product_attention" in "".join(graphs) and "cross_entropy" in "".join(graphs)


@pytest.fixture
def gpu_operators_on_the_cpu(monkeypatch):
    """The real schema of flash attention over our reference, and flex attention uncompiled."""

    def flash(query, key, value, cu_seqlens_q, cu_seqlens_k, max_queries, max_keys, rate, is_causal, debug, **window):
        assert (max_queries, max_keys) == (cu_seqlens_q.diff().max(), cu_seqlens_k.diff().max()) and not is_causal
        limits = cu_seqlens_k.diff().repeat_interleave(cu_seqlens_q.diff())
        varlen = VarlenMetadata(cu_seqlens_q, cu_seqlens_k, limits, max_queries, max_keys)
        assert window.get("window_size_left") == window.get("window_size_right")
        out = reference_attention(query, key, value, windowed(varlen, window.get("window_size_left")), None)
        return out, *(torch.empty(0) for _ in range(4))

    compile = torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda function, **options: compile(function, **options | {"backend": "eager"})
    )
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", flash, "CPU")
        yield


@pytest.mark.parametrize(
    ("layout", "radius"),
    [
        *[(layout, None) for layout in ("dense_mask", "by_shape", "flash")],
        *[(layout, 3) for layout in ("dense_mask", "in_blocks", "flash")],
        *[pytest.param("flex", radius, marks=pytest.mark.slow) for radius in (None, 3)],
    ],
)
def test_attention_layouts_match_the_reference(layout, radius, gpu_operators_on_the_cpu):
    lengths = [70, 4, 70, 1, 70]
    visible = lengths if radius else [7, 4, 8, 1, 7]
    inputs = torch.randn(3, sum(lengths), 2, 16, generator=torch.Generator().manual_seed(0)).unbind()
    offsets, limits = integers([0, *accumulate(lengths)]), integers(visible).repeat_interleave(integers(lengths))
    attend, calls, packed = getattr(kernels, layout)(AttentionJob(*inputs, lengths, visible, 0.0, radius))
    expected = reference_attention(*inputs, windowed(VarlenMetadata(offsets, offsets, limits, 70, 70), radius), None)
    torch.testing.assert_close(packed([attend(*call) for call in calls]), expected)


def test_attention_peers_that_do_another_job_or_cannot_run_are_not_timed(workload, monkeypatch):
    def unmasked(job):
        return kernels.by_shape(job._replace(visible=job.lengths))

    peers = {"unmasked": unmasked, **kernels.PEERS, "cudnn": kernels.GPU_PEERS["cudnn (by shape)"]}
    monkeypatch.setattr(kernels, "PEERS", peers)
    rows = kernels.bench_attention(workload)
    assert [row["dropout"] for row in rows] == [0] * 5 + [0.1] * 5
    assert [row["status"] for row in rows[:5]] == ["ok", "unavailable", "ok", "ok", "unavailable"]
    assert "differs from ours" in rows[1]["cause"]


@pytest.mark.parametrize("is_broken", [False, True])
def test_a_local_layer_is_checked_and_then_timed_at_two_lengths(workload, monkeypatch, is_broken):
    workload = replace(
        workload, overrides=[*workload.overrides, *WINDOWED.split(), "data.seq_len=24", "model.dropout=0"]
    )
    if is_broken:
        kernel = workload.kernel(workload.run())
        blind = kernel._replace(attend=lambda *given, varlen=None, seeds=None: sum(given[:3]))
        monkeypatch.setattr(type(workload), "kernel", lambda *_: blind)
    rows = bench_window(workload)
    assert [(row["part"], row["length"]) for row in rows[:3]] == [("layer", 24), ("layer", 192), ("attention", 24)]
    assert rows[1]["ratio"] == pytest.approx(rows[0]["tokens_per_s"] / rows[1]["tokens_per_s"])
    assert [row["status"] for row in rows[2:]] == (["failed"] * 2 + ["unavailable"] * 4 if is_broken else ["ok"] * 6)


@pytest.mark.parametrize("family", ["bert", "eurobert"])
def test_both_forms_of_each_chain_compute_the_same(workload, family):
    run = workload.run(f"model.family={family}")
    batch = build_batch(run, micro_batch_samples(run))
    chains = [*kernels.block_chains(run.architecture, batch, 0.0, torch.float32)]
    for chain in [*chains, kernels.head_chain(run.architecture, batch, is_compiled=False)]:
        inputs = [torch.randn(shape) for shape in chain.shapes]
        torch.testing.assert_close(chain.ours(*inputs), chain.plain(*inputs), rtol=1e-4, atol=1e-4, msg=chain.name)


def test_the_relative_suite_times_a_peer_that_has_matched_our_output(workload):
    settings = "model.family=deberta model.relative_terms=[bias,c2p,p2c] model.export_as=none model.dropout=0"
    rows = bench_relative(replace(workload, overrides=[*workload.overrides, *settings.split()]))
    assert [row["side"] for row in rows] == ["ours", "ours (no terms)", "sdpa (dense terms)"]
    assert [row["status"] for row in rows] == ["ok"] * 3
