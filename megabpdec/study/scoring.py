"""What follows pretraining: the export, and then every score from the exported files alone."""

import logging
from pathlib import Path

from megabpdec.convert.export import export
from megabpdec.errors import UserError
from megabpdec.finetune.entities import Entities
from megabpdec.finetune.job import finetune
from megabpdec.finetune.models import Backbone
from megabpdec.finetune.results import LENGTH_IN_VERSION_1
from megabpdec.finetune.tasks import find_task
from megabpdec.finetune.texts import Numbers
from megabpdec.study.probe import probe
from megabpdec.study.record import PROBE, SCORES_FORMAT, StudyRun, read_record

log = logging.getLogger(__name__)

DEFAULTS = 2  # the version of `finetune`'s defaults. Scores of version 1 don't state it


def score_run(study: Path, name: str) -> None:
    """Each score is stored as it is found, and none is found twice."""
    record = read_record(study)
    runs = {run.name: run for run in record.runs(study)}
    if (run := runs.get(name)) is None:
        raise UserError(f"The study in {study} has no run {name}. It has {', '.join(runs)}.")
    if not run.is_trained:
        raise UserError(f"{run.folder} has not finished pretraining. Run the study's command again.")
    if not run.encoder.exists():
        export(run.folder, run.encoder, run.variant.steps, as_encoder=True)
    for measure in run.unscored:
        log.info("Scoring %s.", measure)
        if measure == PROBE and record.probe:
            facts = probe(run.encoder, record.probe) | {"settings": record.probe.settings.model_dump()}
        else:
            task = record.tasks[measure]
            # So the seeds differ in fine-tuning too, unless the study lists seeds of its own for that.
            overrides = [f"run.seed={run.seed}", *_as_begun(run, measure), *task.overrides]
            facts = finetune(measure, str(run.encoder), Path(task.data), None, overrides).facts()
            facts |= {"settings": overrides, "defaults": DEFAULTS}
        SCORES_FORMAT.write(run.score_file(measure), facts)


def _as_begun(run: StudyRun, name: str) -> list[str]:
    """The settings that keep a new score comparable with those that the study has from older defaults."""
    if all("defaults" in scores for other in run.record.runs(run.study) if (scores := other.scores(name))):
        return []
    task = find_task(name)
    if task.head in (Numbers, Entities):
        raise UserError(
            f"An earlier release, which trained {name} in another way, found this study's scores for it. To score "
            f"every run alike, remove */seed-*/scores/{name}-* and */seed-*/encoder in {run.study}, and run it again."
        )
    positions = Backbone(str(run.encoder), str(run.encoder)).positions
    return [f"data.seq_len={min(task.seq_len or LENGTH_IN_VERSION_1, positions)}"]
