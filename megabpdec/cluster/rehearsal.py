"""A job's checks and downloads, done before it queues: a compute node may be offline, and days away."""

from megabpdec.cluster.request import Request
from megabpdec.config import Config
from megabpdec.parallel.world import World
from megabpdec.training.checks import checked_run
from megabpdec.training.run import Run
from megabpdec.training.trackers import check_trackers


def rehearse(config: Config, request: Request) -> Run:
    """Refuses what `train` would, but for the hardware. The run's config has absolute paths."""
    if not request.wrapper and not request.python and not request.setup:  # or the nodes have other packages
        check_trackers(config)
    nodes = [f"node {number}" for number in range(request.nodes) for _ in range(request.ranks_per_node)]
    return checked_run(config, World(), nodes)
