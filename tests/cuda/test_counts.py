"""What a steady step of `bpdec-base` costs the host and the network, on each of 2 devices."""

from functools import cache

import pytest

from tests.cuda.base_model import RANKS, base_settings, make_text
from tests.cuda.counts import count
from tests.cuda.probes import events_in, trace_one_step
from tests.cuda.runs import train_on_cuda

MOST_LAUNCHES = 750  # for each micro-batch
PADDING = 1.001  # of flat buffers, and the few scalars that a step sums


@pytest.fixture(scope="module")
def measure(tmp_path_factory):
    """Gives the counts of each rank, and the number of parameters."""
    text = make_text(tmp_path_factory.mktemp("text"))

    @cache
    def measured(micro_batches, zero):
        arguments = ["bpdec-base", *base_settings(text, micro_batches, zero)]
        run = train_on_cuda(arguments, tmp_path_factory.mktemp("run"), RANKS, [trace_one_step], timeout=1200)
        assert len(run.reports) == RANKS
        return [count(events_in(facts)) for facts in run.reports], run.reports[0]["parameters"]

    return measured


@pytest.fixture(params=[(1, 1), (8, 1), (1, 2)], ids=["ZeRO 1", "8 micro-batches", "ZeRO 2"])
def case(request):
    return request.param


pytestmark = pytest.mark.xdist_group("counts")  # one worker, so that each case runs once


def test_launches(measure, case):
    (ranks, _), (micro_batches, _) = measure(*case), case
    for counts in ranks:
        assert 14 * 12 * micro_batches < counts.launches, "14 blocks make 12 products each"
        assert counts.launches <= MOST_LAUNCHES * micro_batches


def test_the_host_waits_once_at_most(measure, case):
    for counts in measure(*case)[0]:
        assert counts.synchronisations <= 1
        assert counts.blocking_cpu_collectives == 0


def test_gradients_are_reduced_during_the_backward_pass(measure, case):
    ranks, parameters = measure(*case)
    for counts in ranks:
        assert counts.reduced_bytes >= 4 * parameters
        assert counts.reduced_early_bytes >= 0.8 * counts.reduced_bytes


def test_no_more_is_sent_than_an_fp32_reduce_scatter_and_a_bf16_all_gather(measure, case):
    ranks, parameters = measure(*case)
    gradients, weights = (size * parameters * (RANKS - 1) / RANKS for size in (4, 2))
    for counts in ranks:
        assert counts.sent_bytes <= (gradients + weights) * PADDING
        assert counts.unoverlapped_bytes <= (0.2 * gradients + weights) * PADDING
