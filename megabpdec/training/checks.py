"""What can be refused without the hardware. `train` and `slurm` both ask."""

from collections.abc import Sequence

from megabpdec.config import Config
from megabpdec.parallel.layout import check_layout
from megabpdec.parallel.placement import check_tensor_groups
from megabpdec.parallel.world import World
from megabpdec.training.resume import check_same_run, checkpoint_to_resume, with_micro_batch_of
from megabpdec.training.run import Run, prepare


def checked_run(config: Config, world: World, nodes: Sequence[str]) -> Run:
    """`nodes` names the node of each rank that will train."""
    resumed = checkpoint_to_resume(config, world)
    run = prepare(with_micro_batch_of(resumed.record, config) if resumed else config, world, resumed)
    if resumed:
        check_same_run(resumed.record, run.record(run.start.progress))
    check_layout(config.parallel, run.architecture, len(nodes))
    check_tensor_groups(config.parallel.tensor, nodes)
    return run
