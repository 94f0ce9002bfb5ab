"""The planner's estimates of memory and communication, against real ranks. `-s` shows the errors."""

import json
from functools import partial

import pytest

from megabpdec.config import load_config
from megabpdec.engine import memory
from megabpdec.planner.cost_model import traffic
from megabpdec.training.out_of_memory import stages_of
from megabpdec.training.teacher import with_teacher
from tests.data.test_packing import write_by_hand
from tests.jobs import overrides, rare, slow
from tests.models import architecture_for
from tests.planner.meter import measure_steps
from tests.teachers import save_teacher

TOLERANCES = {"state": 0.05, "activations": 0.2, "peak": 0.1, "sent": 0.2}
SMALL = "model.layers=4 model.hidden=64 model.mlp=null model.max_positions=64 data.seq_len=64 train.micro_batch=4"
# Shrunk with the model, so that it fills several buckets and has matrices that ZeRO 3 shards, as a real one does.
SHRUNK = {"REDUCE_BUCKET_ELEMENTS": 30_000, "BUCKET_ELEMENTS": 60_000, "PERSISTENCE_THRESHOLD": 1000}

BF16, RECOMPUTE = "train.precision=bf16", "train.recompute=true"
SEQUENCE = "parallel.tensor=2 parallel.sequence=true"
ALBERT = "model.family=albert model.embedding_size=16"
GROUPED = "model.family=eurobert model.heads=4 model.kv_heads=1"
DEBERTA = "model.family=deberta model.relative_buckets=32 model.relative_distance=64"
LOCAL = "model.family=ultrabert model.window=22 model.lm_head_size=96"


def compare(trainings, folder, settings, ranks, vocab_size):
    """Every rank, with micro-batches enough to fill a pipeline while gradients exist."""
    config = load_config("tiny", [*trainings.settings, *overrides(settings)])
    dp_size, size = ranks // config.parallel.tensor // config.parallel.pipeline, config.train.micro_batch
    config = config.updated("train", global_batch=(2 + config.parallel.pipeline) * size * dp_size)
    before = partial(measure_steps, folder, SHRUNK, config.parallel.pipeline > 1)
    steps = 2 if config.parallel.zero == 3 else 1  # ZeRO 3 learns its prefetch order in the first
    settings += f" train.steps={steps} train.global_batch={config.train.global_batch} train.validate_every=0"
    trainings.run(settings, ranks, before=before, timeout=900).outcome.check()

    architecture = with_teacher(architecture_for(config, vocab_size), config)
    stages = stages_of(config, architecture, ranks, config.train.precision, False)
    errors = {name: [] for name in TOLERANCES}
    for rank in range(ranks):
        stage, measured = stages[rank * len(stages) // ranks], json.loads((folder / f"{rank}.json").read_text())
        needed = memory.footprint(stage, size)
        offloaded = needed.offloaded  # on a CPU, that is the same memory
        planned = {
            "state": needed.state + offloaded,
            "activations": needed.activations,
            "peak": needed.peak + offloaded,
            "sent": sum(traffic(stage, size)),
        }
        for name in errors:
            errors[name].append(planned[name] / measured[name] - 1)
    worst = {name: max(values, key=abs) for name, values in errors.items()}
    print("\n", ", ".join(f"{name} {error:+.1%}" for name, error in worst.items()))
    assert all(abs(worst[name]) <= most for name, most in TOLERANCES.items()), worst


@pytest.mark.parametrize(
    ("layout", "ranks"),
    [
        slow(f"parallel.zero=1 {BF16} {RECOMPUTE}", 2),
        (f"parallel.zero=2 {BF16} {LOCAL}", 2),
        slow("parallel.zero=3", 2),
        slow(f"parallel.tensor=2 model.family=megatron {RECOMPUTE}", 2),
        (f"{SEQUENCE} {BF16}", 2),
        ("parallel.pipeline=2", 2),
        slow(f"parallel.pipeline=2 {BF16}", 4),
        slow("parallel.zero=1 model.kernels=torch", 2),
        slow("parallel.zero=1 train.precision=fp16 optimizer.name=lamb", 2),
        slow("parallel.zero=1 objective.handover=0.9", 2),
        slow("parallel.zero=2", 3),
        slow(f"parallel.zero=2 parallel.offload=true {BF16}", 2),
        slow("parallel.pipeline=3", 3),
        slow(f"{SEQUENCE} parallel.zero=3 {BF16} {RECOMPUTE}", 4),
        slow(f"{SEQUENCE} parallel.pipeline=2", 8),
        slow(f"parallel.pipeline=3 {ALBERT}", 3),
        slow(f"parallel.zero=3 {ALBERT} model.hidden=192", 2),  # the shared layer is too large to stay gathered
        slow(f"{SEQUENCE} parallel.pipeline=2 {GROUPED}", 4),
        slow("parallel.tensor=2 distill.teacher=TEACHER", 2),
        rare(f"parallel.tensor=2 {DEBERTA}", 2),
        rare(f"parallel.pipeline=2 {DEBERTA} objective.kind=rtd", 2),
        rare(f"{SEQUENCE} model.family=electra objective.kind=rtd generator.hidden=32 generator.sharing=plain", 2),
        rare("parallel.zero=1 model.family=t5 model.head_dim=24 model.kernels=torch model.export_as=none", 2),
    ],
)
def test_a_small_model(trainings, tokenizer, tmp_path, monkeypatch, layout, ranks):
    for name, value in SHRUNK.items():
        monkeypatch.setattr(memory, name, value)
    # The plan is for full-length samples. PyTorch's attention needs less memory for shorter ones.
    write_by_hand(tmp_path / "full", [[list(range(100 + start, 162 + start))] for start in range(200)])
    data = f"data.train={tmp_path / 'full'} data.tokenizer={tokenizer.name}"
    if "TEACHER" in layout:
        save_teacher(tmp_path / "teacher", tokenizer, hidden_size=192, intermediate_size=384)
        layout = layout.replace("TEACHER", str(tmp_path / "teacher"))
    compare(trainings, tmp_path, f"{SMALL} {data} {layout}", ranks, tokenizer.vocab_size)
