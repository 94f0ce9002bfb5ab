import pytest

from benchmarks.faults import campaign


@pytest.mark.slow
def test_a_short_fault_campaign_on_a_pipeline(trainings, tmp_path):
    assert len(campaign(trainings, tmp_path, kills=6, freezes=1, ranks=2, overrides="parallel.pipeline=2")) == 7
