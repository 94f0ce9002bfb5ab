"""Who chooses attention's tiles, and where they are kept. Timing and the GPU are replaced; tests/cuda has the rest."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier
from types import SimpleNamespace

import pytest
import torch
import triton

from megabpdec.config import load_config
from megabpdec.distributed.context import DistContext
from megabpdec.engine.hardware import TRITON, AttentionKernel
from megabpdec.errors import UserError
from megabpdec.training import attention_tiles
from megabpdec.training.attention_tiles import with_tiles_of_run
from megabpdec.training.run_dir import TILES_FILE
from megabpdec_kernels.attention.check import KernelMismatch
from megabpdec_kernels.attention.fused import tuning
from megabpdec_kernels.attention.fused.tiles import Tiles, Tiling
from megabpdec_kernels.attention.triton_attention import triton_attention, with_tiles

TABLE, FIRST, SECOND = (Tiling(*[Tiles(side, 32, 4, 2)] * 3) for side in (64, 32, 16))


class Machine:
    """Each timing gives other tiles, as a real one might."""

    def __init__(self, folder):
        self.folder, self.gpu, self.winners, self.wrong = folder, "A", [FIRST, SECOND], None
        self.checked = set()

    def start(self, name="run", step=0, dist_ctx=None, kernel=TRITON, precision="bf16", dropout=0.1, **shape):
        run = SimpleNamespace(
            config=load_config("tiny", [f"run.dir={self.folder / name}", f"model.dropout={dropout}"]),
            architecture=SimpleNamespace(**{"head_size": 64, "window": 0, "relative_terms": ()} | shape),
            start=SimpleNamespace(progress=SimpleNamespace(step=step)),
        )
        return with_tiles_of_run(AttentionKernel(triton_attention, kernel), run, precision, dist_ctx or DistContext())

    def check(self, attend, *settings):
        self.checked.add((attend, *settings[-2:]))
        if self.wrong and attend is with_tiles(self.wrong):
            raise KernelMismatch("off by 1")
        return 0.0


@pytest.fixture
def machine(monkeypatch, tmp_path):
    machine = Machine(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: machine.gpu)
    monkeypatch.setattr(tuning, "tune", lambda *_: machine.winners.pop(0))
    monkeypatch.setattr(attention_tiles.TuningKey, "default_tiling", lambda _: TABLE)
    monkeypatch.setattr(attention_tiles, "check_attention", machine.check)
    return machine


def test_tiles_are_timed_once_and_a_run_keeps_its_own_without_the_cache(machine):
    assert machine.start().tiles == f"{FIRST}: timed now"
    assert machine.start("another").attend is with_tiles(FIRST)
    shutil.rmtree(machine.folder / "cache")
    assert machine.start("a third").attend is with_tiles(SECOND)
    assert machine.start(step=5).attend is with_tiles(FIRST)


@pytest.mark.parametrize(
    "change", ["gpu", "triton", "source", {"precision": "fp16"}, {"head_size": 32}, {"dropout": 0}]
)
def test_what_could_change_the_winner_is_timed_again(machine, monkeypatch, change):
    machine.start()
    if change == "gpu":
        machine.gpu = "B"
    elif change == "triton":
        monkeypatch.setattr(triton, "__version__", "9")
    elif change == "source":
        monkeypatch.setattr(attention_tiles, "SOURCES", attention_tiles.SOURCES[1:])
    assert machine.start("another", **change if isinstance(change, dict) else {}).attend is with_tiles(SECOND)


def test_local_layers_have_their_own_tiles_and_share_the_cache_of_global_ones(machine):
    machine.start("without windows")
    kernel = machine.start(window=128)
    assert kernel.tiles.startswith(f"{FIRST}: timed before")
    assert kernel.tiles.endswith(f"; in local layers, {SECOND}: timed now")
    shutil.rmtree(machine.folder / "cache")
    assert kernel.attend is machine.start(step=5, window=128).attend is with_tiles(FIRST, SECOND)


def test_relative_terms_have_their_own_tiles_which_are_checked_with_those_terms(machine):
    machine.start("without them")
    machine.winners.append(TABLE)
    kernel = machine.start(relative_terms=("c2p", "p2c"))
    assert kernel.tiles.startswith(f"{FIRST}: timed before")
    assert kernel.tiles.endswith(f"; with relative terms, {SECOND}: timed now")
    assert (with_tiles(None, None, SECOND), False, ("c2p", "p2c")) in machine.checked
    assert machine.start("other terms", relative_terms=("bias",)).attend is with_tiles(FIRST, None, TABLE)
    shutil.rmtree(machine.folder / "cache")
    assert machine.start(step=5, relative_terms=("c2p", "p2c")).attend is with_tiles(FIRST, None, SECOND)


def test_a_record_from_before_windows_is_used_as_it_is(machine):
    tiling = {"forward": [16, 32, 4, 2], "query_backward": [16, 32, 4, 2], "key_backward": [16, 32, 4, 2]}
    record = {"format": "megabpdec-tiles", "version": 1, "tilings": {"A, bf16, head size 64, with dropout": tiling}}
    (machine.folder / "run").mkdir()
    (machine.folder / "run" / TILES_FILE).write_text(json.dumps(record))
    assert machine.start(step=5).attend is with_tiles(SECOND)
    assert json.loads((machine.folder / "run" / TILES_FILE).read_text()) == record


@pytest.mark.parametrize("window", [0, 128])
def test_a_run_without_a_record_resumes_with_the_table_for_good(machine, window):
    machine.start("fills the cache", window=window)
    for origin in ("the defaults", "the run's"):
        kernel = machine.start(step=5, window=window)
        assert kernel.attend is triton_attention and kernel.tiles.startswith(f"{TABLE}: {origin}")


def test_a_run_that_moves_keeps_tiles_for_each_kind_of_gpu(machine):
    for step, (machine.gpu, tiling) in enumerate([("A", FIRST), ("B", SECOND), ("A", FIRST)]):
        assert machine.start(step=step).attend is with_tiles(tiling)
        shutil.rmtree(machine.folder / "cache", ignore_errors=True)


def test_one_rank_of_each_kind_chooses_for_the_others(machine, monkeypatch):
    gpus, slots, barrier = ["A", "B", None, "A", "B"], {}, Barrier(5, timeout=60)

    def all_gather_object(dist_ctx, value):
        slots[dist_ctx.rank] = value
        barrier.wait()
        values = [slots[rank] for rank in range(dist_ctx.world_size)]
        barrier.wait()
        return values

    def start(rank):
        return machine.start(dist_ctx=DistContext(rank, len(gpus)), kernel=TRITON if gpus[rank] else "PyTorch")

    monkeypatch.setattr(DistContext, "all_gather_object", all_gather_object)
    monkeypatch.setattr(DistContext, "device", property(lambda dist_ctx: dist_ctx.rank))
    monkeypatch.setattr(torch.cuda, "get_device_name", gpus.__getitem__)
    with_tiles(FIRST), with_tiles(SECOND)  # real ranks don't share a process in which to register operators
    with ThreadPoolExecutor(len(gpus)) as pool:
        kernels = list(pool.map(start, range(len(gpus))))
    assert kernels[0] == kernels[3] and kernels[1] == kernels[4] and kernels[2].tiles is None
    assert {kernels[0].attend, kernels[1].attend} == {with_tiles(FIRST), with_tiles(SECOND)}
    assert len(json.loads((machine.folder / "run" / TILES_FILE).read_text())["tilings"]) == 2


DAMAGE = [lambda text: text[:40], lambda text: text.replace("32", "33"), lambda text: text.replace("tiling", "x")]


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_cache_is_replaced_and_a_damaged_record_refused(machine, damage):
    machine.start()
    for path in machine.folder.rglob("*.json"):
        path.write_text(damage(path.read_text()))
    assert machine.start("another").tiles == f"{SECOND}: timed now"
    assert machine.start("a third").tiles.startswith(f"{SECOND}: timed before")
    with pytest.raises(UserError, match=TILES_FILE):
        machine.start(step=5)


def test_a_cache_that_cannot_be_written_costs_only_a_warning(machine, caplog):
    (machine.folder / "cache").touch()
    assert machine.start().attend is with_tiles(FIRST)
    assert "Set XDG_CACHE_HOME" in caplog.text


def test_a_winner_that_is_wrong_is_neither_used_nor_cached(machine, caplog):
    machine.wrong = FIRST
    assert machine.start().attend is triton_attention
    assert "keeps the default tiles" in caplog.text and "off by 1" in caplog.text
    assert not (machine.folder / "cache").exists()


def test_recorded_tiles_that_have_become_wrong_stop_the_run(machine):
    machine.start()
    machine.wrong = FIRST
    with pytest.raises(UserError, match=f"off by 1. Remove .*{TILES_FILE}"):
        machine.start(step=5)


def test_other_kernels_leave_no_record(machine):
    assert machine.start(kernel="PyTorch").tiles is None
    assert not list(machine.folder.iterdir())
