import json

import pytest

from tests.jobs import command


def statuses(rows, key):
    return {row[key]: row["status"] for row in rows}


def break_the_memory_suite():
    from megabpdec.bench import training

    training.bench_memory = lambda _: print("noise") or 1 / 0


def test_bench_reports_every_suite_though_one_fails(toy, tmp_path):
    suites, options = ["memory", "masking", "length"], ["--turns", 1, "--json", "--output", tmp_path / "out.json"]
    outcome = command("bench", *suites, *toy, "data.seq_len=16", *options, before=break_the_memory_suite)
    report = json.loads(outcome.stdout)
    assert outcome.codes == [1] and not report["ok"] and report == json.loads((tmp_path / "out.json").read_text())
    memory, masking, length = (report["results"][suite] for suite in suites)
    assert memory == [{"status": "failed", "cause": "ZeroDivisionError: division by zero"}]
    assert [row["unit"] for row in masking] == ["token"] * 3 + ["word"] * 3
    assert masking[1]["ratio"] == pytest.approx(masking[0]["tokens_per_s"] / masking[1]["tokens_per_s"])
    assert statuses(length, "side") == {f"length {tokens}": "ok" for tokens in (16, 32, 64, 128, 256)}
    assert 1 < length[1]["predicted_ratio"] < length[-1]["predicted_ratio"] < 16


@pytest.mark.slow
def test_bench_trains_beside_the_peer(toy):
    report = command("bench", "training", *toy, "--sides", "bert,transformers", "--turns", 1, "--json").json()
    ours, peer = report["results"]["training"]
    assert ours["how"].startswith("C++") and peer["how"] == "SDPA"
    assert ours["peak_rss_mb"] < peer["peak_rss_mb"], "only the peer's process imports transformers"
    assert 0 < peer["padding"] < 0.9 and 0 < ours["data_wait"] < 1
    assert 0 < ours["matmul_share"] < 1, "no model is faster than a large matmul"
    assert report["machine"]["torch"] and report["settings"]["precision"] == "fp32"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("bench trainng", "`trainng` is not a suite"),
        ("bench data.seq_len=8", "Name at least one suite"),
        ("bench training --sides ours,hf", "`hf` is not a side"),
        ("bench masking data.seqlen=8", "Did you mean data.seq_len"),
        ("bench window", "needs a local layer"),
        ("gpu-check", "sees no GPU"),
    ],
)
def test_mistakes_get_one_message(arguments, message):
    assert message in command(*arguments.split(), environment={"CUDA_VISIBLE_DEVICES": ""}).error()
