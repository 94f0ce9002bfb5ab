"""A study that an earlier release began scores its remaining runs by that release's rules."""

from pathlib import Path

import pytest

from megabpdec.finetune.settings import load_settings
from megabpdec.study.scoring import _earlier_overrides
from megabpdec.study.study_dir import read_plan


@pytest.mark.parametrize("version", ["version-1", "version-2"])
def test_labels_are_read_as_they_were_for_the_stored_scores(version):
    folder = Path(__file__).parents[1] / "stored" / version / "study"
    [run] = read_plan(folder).runs(folder)
    settings = load_settings(_earlier_overrides(run, "classify"), {})
    data = settings.data
    assert settings.train.keep_epoch == "last"
    assert (data.similar_labels, data.placeholders, data.max_lost) == ("merge", [], 1)
