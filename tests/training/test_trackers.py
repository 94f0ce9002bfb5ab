"""Weights & Biases offline, and MLflow on a folder."""

import json
import struct
import sys
from contextlib import closing
from threading import Event, Semaphore

import pytest

from megabpdec.config.loading import load_config
from megabpdec.training import metrics as trackers


def hide_wandb():
    sys.modules["wandb"] = None


def test_a_missing_package_is_refused_by_name(trainings):
    run = trainings.run("run.track=wandb", before=hide_wandb)
    assert "pip install wandb" in run.outcome.error() and not any(run.folder.iterdir())


def test_a_stuck_then_broken_tracker_neither_blocks_nor_ends_the_run(monkeypatch):
    released, warnings = Event(), []

    class Broken:
        def send(self, steps):
            assert released.wait(10)
            raise ConnectionError("gone")

        def close(self):
            pass

    monkeypatch.setattr(trackers.log, "warning", lambda text, *values: warnings.append(text % values))
    tracker = trackers.AsyncTracker("mlflow", Broken())
    for step in range(100):
        tracker.add(step, {"loss": 1.0})
    released.set()
    tracker.close()
    assert warnings == [
        "Sending to mlflow failed (gone). The steps will be sent again.",
        "mlflow didn't take some steps (gone). metrics.jsonl has them all.",
    ]


def test_tracking_goes_on_after_an_outage_and_after_a_step_that_is_never_taken():
    tried, taken = Semaphore(0), []

    class Flaky:
        outage = 2

        def send(self, steps):
            self.outage -= 1
            tried.release()
            if self.outage >= 0 or steps[0][0] == 1:
                raise ConnectionError("gone")
            taken.extend(step for step, _ in steps)

        def close(self):
            taken.append("closed")

    tracker = trackers.AsyncTracker("mlflow", Flaky())
    for step in range(1, 6):
        tracker.add(step, {"loss": 1.0})
        assert step > 3 or tried.acquire(timeout=10)
    tracker.close()
    assert taken.pop() == "closed" and sorted(taken) == [2, 3, 4, 5]


@pytest.mark.slow
def test_mlflow_takes_any_name_any_setting_and_any_number_of_steps(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "mlflow").as_uri())
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    import mlflow

    sources = [
        "wiki",
        "shard-*",
        "shard-?",
        "shard-_",
        "a/b",
        "a:b",
        "a b",
        "a",
        "../a",
        "/a",
        "a/",
        ".",
        "[ab]",
        "\udcff",
    ]
    sources += [letter * 300 + end for letter in "x東" for end in "12"]
    names = ["valid_loss", *(f"valid_loss/{source}" for source in sources)]
    shards = [f"/data/shard-{number:05}" for number in range(1000)]
    config = load_config("tiny", [f"data.train=[{', '.join(shards)}]", f"run.dir={tmp_path}"])
    with closing(trackers.open_tracker("mlflow", config)) as tracker:
        tracker.add(0, {name: float(index) for index, name in enumerate(names)})
        for step in range(1, 1101):
            tracker.add(step, {"loss": -1.0})
    run = mlflow.get_run(mlflow.active_run().info.run_id)
    mlflow.end_run()

    assert sorted(run.data.metrics.values()) == [-1, *range(len(names))] and run.data.metrics["valid_loss wiki"] == 1
    assert len(mlflow.MlflowClient().get_metric_history(run.info.run_id, "loss")) == 1100
    parts = [value for key, value in sorted(run.data.params.items()) if key.startswith("data.train")]
    assert "".join(parts) == str(shards)


def records_in(path):
    """A .wandb file is a header of 7 bytes, then LevelDB's log: blocks of 32 KiB that hold pieces of records."""
    content, place, record = path.read_bytes(), 7, b""
    while place + 7 <= len(content):
        _, length, kind = struct.unpack_from("<IHB", content, place)
        record, place = record + content[place + 7 : place + 7 + length], place + 7 + length
        if kind in (1, 4):  # a whole record, or its last piece
            yield record
            record = b""
        if (left := -place % 32768) < 7:
            place += left


def losses_in_wandb(folder, metric="loss"):
    from wandb.proto.wandb_internal_pb2 import Record

    for path in sorted(folder.glob("wandb/offline-run-*/*.wandb")):
        for record in map(Record.FromString, records_in(path)):
            if logged := {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}:
                yield path.stem, logged["step"], logged.get(metric)


@pytest.mark.slow
def test_both_get_every_step_under_one_id_across_a_resume(trainings, tmp_path, monkeypatch):
    variables = {"MLFLOW_TRACKING_URI": (tmp_path / "mlflow").as_uri(), "MLFLOW_ALLOW_FILE_STORE": "true"}
    variables |= {"MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    variables |= {f"WANDB_{kind}_DIR": str(tmp_path / kind) for kind in ("CACHE", "CONFIG", "DATA")}
    for stop in ("run.stop_step=4", ""):
        run = trainings.run(f"run.track=wandb,mlflow {stop}", folder=tmp_path / "run", environment=variables)
    expected, ids = list(enumerate(run.column("loss"), 1)), json.loads((run.folder / "trackers.json").read_text())
    assert len(expected) == 10

    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    from mlflow import MlflowClient

    client = MlflowClient()
    assert sorted((point.step, point.value) for point in client.get_metric_history(ids["mlflow"], "loss")) == expected
    stored = client.get_run(ids["mlflow"])
    assert (stored.data.params["model.hidden"], stored.info.status) == ("32", "FINISHED")
    expected.insert(0, (0, None))  # the validation before the first step
    assert list(losses_in_wandb(run.folder)) == [(f"run-{ids['wandb']}", *point) for point in expected]
