import json
import os
import time
from itertools import accumulate
from pathlib import Path

import pytest

from megabpdec.bench.results import new_report
from megabpdec.config import load_config
from megabpdec.diagnostics.gpu_check import TARGETS, Part, run_stages, stages, target_row
from tests.jobs import command

ROOT = Path(__file__).parents[2]
NO_TRITON = {"TRITON_INTERPRET": "0"}


def statuses(rows, key):
    return {row[key]: row["status"] for row in rows}


def break_the_second_rank():
    import torch.distributed as dist

    from megabpdec_kernels import _cpu

    def doubled(values, **options):
        all_reduce(values, **options)
        values *= 2

    if os.environ["RANK"] == "1":
        all_reduce, dist.all_reduce = dist.all_reduce, doubled
        _cpu.dropout = lambda values, out, *_: out.__setitem__(..., values)


def test_doctor_names_what_is_wrong_on_any_rank():
    outcome = command("doctor", "--json", ranks=2, before=break_the_second_rank, environment=NO_TRITON)
    rows = json.loads(outcome.stdout)["results"]["checks"]
    failed = {row["check"]: row["cause"] for row in rows if row["status"] == "failed"}
    assert outcome.codes[0] == 1 and all(check.endswith(" on rank 1") for check in failed)
    assert failed["dropout on rank 1"] == "it differs from the reference"
    assert failed["collectives on rank 1"] == "all-reduce gave wrong values"
    assert statuses(rows, "check")["collectives"] == statuses(rows, "check")["masker"] == "ok"


def test_a_part_that_crashes_or_hangs_costs_only_itself(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("crashes.py").write_text("raise SystemExit('out of luck')")
    Path("hangs.py").write_text("import time; time.sleep(600)")
    Path("looks.py").write_text("import shutil; shutil.copy('out.json', 'seen.json')")
    plan = [[Part("crash", ["crashes"], 60), Part("hang", ["hangs"], 0.1)], [Part("later", ["looks"], 60)]]
    report = new_report("gpu-check") | {"logs": {}}
    run_stages(plan, report, Path("out.json"), time.monotonic() + 100)
    assert statuses(report["results"]["parts"], "part") == {"crash": "failed", "hang": "failed", "later": "ok"}
    assert not report["ok"] and report["logs"]["crash"] == "out of luck\n"
    assert len(json.loads(Path("seen.json").read_text())["results"]["parts"]) == 2

    late = [[Part("needed", ["hangs"], 600)], [Part("extra", ["hangs"], 600, is_required=False)]]
    run_stages(late, report, None, time.monotonic() + 0.1)
    assert statuses(report["results"]["parts"], "part") == {"needed": "failed", "extra": "skipped"}


@pytest.mark.parametrize(
    ("gpu", "speed", "met"), [("NVIDIA H100", 451e3, True), ("NVIDIA H100", 449e3, False), ("NVIDIA A100", 451e3, None)]
)
def test_targets_are_judged_only_where_they_were_measured(gpu, speed, met):
    results = {
        "window: window": [{}, {"ratio": 1.21}],
        "modernbert-base: training": [{"tokens_per_s": speed}, {"ratio": 1.6}],
        "modernbert-4096: training": [{"status": "failed"}],
    }
    rows = [target_row(target, {"machine": {"gpus": [gpu]}, "results": results}) for target in TARGETS]
    assert [row.get("met") for row in rows] == [False, True, None, met, None]
    assert {row["status"] for row in rows} == {"ok", "skipped"}


@pytest.mark.parametrize(("overrides", "tokens"), [([], 32_768), (["train.micro_batch=16"], 8192)])
def test_every_training_part_has_micro_batches_of_equally_many_tokens(overrides, tokens):
    parts = [part for stage in stages(overrides, ROOT) for part in stage]
    for words in (part.arguments for part in parts if "training" in part.arguments):
        preset = words[words.index("--config") + 1] if "--config" in words else "bpdec-base"
        config = load_config(preset, [word for word in words if "=" in word])
        assert config.train.micro_batch * config.data.seq_len == tokens
    assert {target.table.partition(":")[0] for target in TARGETS} <= {part.name for part in parts}


def test_the_required_parts_have_their_whole_time_by_default_and_all_parts_in_40_minutes():
    plan = stages([], ROOT)
    ends = list(accumulate(max(part.seconds for part in stage) for stage in plan))
    assert max(end for end, stage in zip(ends, plan, strict=True) if stage[0].is_required) <= 9.5 * 60
    assert ends[-1] <= 40 * 60


@pytest.mark.slow
def test_gpu_check_runs_whole_on_a_cpu(manual, tmp_path):
    model = "model.layers=2 model.hidden=32 model.heads=2 decoder.layers=0 model.kernels=auto train.precision=fp32"
    data = f"data.tokenizer={manual}/tokenizer data.seq_len=32 train.global_batch=4 train.micro_batch=4"
    options = ["--on-cpu", "--minutes", 25, "--tests", ROOT / "tests/kernels/test_triton_check.py"]
    options += [*model.split(), *data.split(), "optimizer.lr=1e-2", "--output", tmp_path / "out.json"]
    outcome = command("gpu-check", *options, before=allow_for_a_slow_machine, timeout=1600)
    report = json.loads((tmp_path / "out.json").read_text())
    assert outcome.codes == [0] and report["finished"], f"{outcome.stdout}\n{report['logs']}"

    results = report["results"]
    assert ["met" in row for row in results.pop("targets")] == [True, True, False, False, False]
    others = [(title, row["status"]) for title, rows in results.items() for row in rows if row["status"] != "ok"]
    assert others == [("windowed run: soundness", "skipped")] and len(results["parts"]) == 10
    assert statuses(results["windowed run: soundness"], "check")["no recompilation"] == "ok"
    assert results["doctor: checks"][-1]["detail"].endswith("ranks: 2")
    assert [row["side"] for row in results["modernbert-base: training"]] == ["ours", "tuned"]
    assert {
        "kernels: attention",
        "window: window",
        "relative: relative",
        "pointwise: pointwise",
        "memory: memory",
    } < set(results)


def allow_for_a_slow_machine():
    from megabpdec.diagnostics import gpu_check

    # The same suites as others, so left out.
    alike = ("short run", "relative run", "relative train", "bpdec-base", "bpdec-large", "deberta-v3-base")
    alike += ("modernbert-4096",)

    def eased(part):  # compiling the peer would take a minute, and tests/bench covers it
        arguments = [word.replace("ours,compiled", "ours,tuned") for word in part.arguments]
        return part._replace(seconds=900, arguments=arguments)

    gpu_check.stages = lambda *given: [
        [eased(part) for part in stage if part.name not in alike] for stage in stages(*given)
    ]
