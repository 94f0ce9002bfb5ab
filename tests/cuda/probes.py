"""What is put into a rank before the real command starts in it."""

import json
import os
import time
from pathlib import Path

from tests.cuda.counts import Counter
from tests.cuda.standin import Event, opened_devices


def before_each_step(call):
    """`call` is given the engine."""
    from megabpdec.engine.engine import Engine

    forward_backward = Engine.forward_backward

    def probed(engine, *arguments, **options):
        call(engine)
        return forward_backward(engine, *arguments, **options)

    Engine.forward_backward = probed


def skip_attention_check():
    """For a run without values, in which the check at start-up would have nothing to compare."""
    from megabpdec_kernels.attention import check

    check.check_case = lambda *_: 0.0


def skip_tile_timing():
    """It compiles every candidate, and on the stand-in they all take the same time."""
    from megabpdec.training import attention_tiles as tiles

    tiles._fastest_tiles = lambda key: tiles.TileChoice(key.default_tiling(), "the defaults")


def report(**facts):
    """Leaves a file for this rank beside the NCCL logs."""
    path = Path(os.environ["STANDIN_FOLDER"], f"{os.environ.get('RANK', 0)}.tmp")
    path.write_text(json.dumps(facts))
    path.replace(path.with_suffix(".json"))


def reports(folder):
    return [json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))]


def leave():
    """Ends the process once every rank has reported, without the save that would end a run."""
    while len(reports(Path(os.environ["STANDIN_FOLDER"]))) < int(os.environ.get("WORLD_SIZE", 1)):
        time.sleep(0.01)
    os._exit(0)


def inspect_memory():
    """Reports the devices that the rank has opened, and the weights that a compiled kernel couldn't load."""
    misaligned = set()

    def inspect(engine):
        misaligned.update(name for name, weight in engine.parameters.items() if weight.data_ptr() % 16)
        report(opened=opened_devices(), misaligned=sorted(misaligned), weights=len(engine.parameters))

    before_each_step(inspect)


def trace_one_step():
    """Reports the events of one steady iteration, and ends the run there."""
    from megabpdec.distributed.watchdog import FailureDetector

    counter = Counter()
    FailureDetector.diagnose = lambda *_: None  # the first rank to leave would count as dead

    def trace(engine):
        if events := counter(engine.parameters.values()):
            report(events=events, parameters=sum(weight.numel() for weight in engine.parameters.values()))
            leave()

    before_each_step(trace)


def events_in(facts):
    return [Event(*fields) for fields in facts["events"]]
