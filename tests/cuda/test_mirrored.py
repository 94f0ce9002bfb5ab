"""Whole runs through the CUDA path, with the numbers computed on the CPU."""

import pytest

from tests.cuda.runs import NO_GPU, train_on_cuda
from tests.jobs import Trained, assert_identical, command


def test_tiny_on_wikipedia_has_the_losses_of_the_cpu(shared_data, tmp_path):
    text = shared_data / "corpus/wikipedia-valid.jsonl.gz"
    command("tokenizer", text, "--kind", "wordpiece", "--vocab-size", 4096, "--output", tmp_path / "words").check()
    command("preprocess", text, "--tokenizer", tmp_path / "words", "--output", tmp_path / "wiki").check()
    arguments = ["tiny", f"data.train={tmp_path}/wiki", "data.split=95,5", "train.steps=8", "train.validate_rows=32"]
    arguments += ["optimizer.warmup=2", "train.precision=fp32", "train.compile=false"]

    run = train_on_cuda(arguments, tmp_path / "cuda")
    outcome = command("train", *arguments, f"run.dir={tmp_path}/cpu", environment=NO_GPU)
    on_cpu = Trained(tmp_path / "cpu", outcome)
    assert "device      CPU" in outcome.stderr and "attention   Triton" in run.outcome.stderr
    assert on_cpu.column("loss")[-1] < on_cpu.column("loss")[0] - 0.3, "a run that doesn't learn would prove little"
    for name, tolerance in {"loss": 1e-5, "valid_mask_loss": 1e-5, "grad_norm": 1e-4}.items():
        assert run.column(name) == pytest.approx(on_cpu.column(name), rel=tolerance)


def test_a_stopped_run_resumes_to_the_bit(toy):
    settings = "train.precision=bf16 train.steps=4 checkpoint.every=3"
    stopped = toy.on_cuda(f"{settings} run.stop_step=2", 2)
    assert stopped.status["state"] == "stopped" and stopped.column("step") == [1, 2]
    assert_identical(toy.on_cuda(settings, 2, stopped.folder), toy.on_cuda(settings, 2))
