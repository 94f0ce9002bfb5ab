"""What follows pretraining: the export, and then every score from the exported files alone."""

import logging
from pathlib import Path

from megabpdec.convert.export import export
from megabpdec.errors import UserError
from megabpdec.finetune.job import finetune
from megabpdec.study.probe import probe
from megabpdec.study.record import PROBE, SCORES_FORMAT, read_record

log = logging.getLogger(__name__)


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
            overrides = [f"run.seed={run.seed}", *task.overrides]
            facts = finetune(measure, str(run.encoder), Path(task.data), None, overrides).facts()
            facts["settings"] = overrides
        SCORES_FORMAT.write(run.score_file(measure), facts)
