"""A job's checks and downloads, done before it queues: a compute node may be offline, and days away."""

from megabpdec.config import Config
from megabpdec.parallel.layout import check_layout
from megabpdec.parallel.placement import check_tensor_groups
from megabpdec.parallel.world import World
from megabpdec.training.resume import check_same_run, checkpoint_to_resume
from megabpdec.training.run import prepare


def rehearse(config: Config, nodes: int, ranks_per_node: int) -> Config:
    """Refuses what `train` would, but for the hardware. Returns the config with absolute paths."""
    resumed = checkpoint_to_resume(config, World())
    run = prepare(config, World(), resumed)
    if resumed:
        check_same_run(resumed.record, run.record(run.start.progress))
    check_layout(config.parallel, run.architecture, nodes * ranks_per_node)
    check_tensor_groups(config.parallel.tensor, ["any node"] * ranks_per_node)
    return run.config
