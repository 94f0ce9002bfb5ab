import logging
import time

from megabpdec.utils.logging import ProgressBar


def test_a_resumed_job_logs_its_time_left_now_and_then(monkeypatch, caplog):
    now = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    monkeypatch.setattr("rich.console.monotonic", time.monotonic)
    monkeypatch.setattr(logging.getLogger("megabpdec"), "handlers", [caplog.handler])
    monkeypatch.setattr(logging.getLogger("megabpdec"), "propagate", False)
    with caplog.at_level(logging.INFO, "megabpdec"), ProgressBar("training", 1000, "steps", done=900) as bar:
        for step in range(901, 907):
            now[0] += 4
            bar.update(step, "loss 2")
    assert caplog.messages == [
        "training: 903 of 1,000 steps, loss 2, 0:06:28 left",
        "training: 906 of 1,000 steps, loss 2, 0:06:16 left",
    ]
