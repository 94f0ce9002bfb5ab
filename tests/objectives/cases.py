"""Every objective at toy size, as overrides."""

from megabpdec.config import load_config
from megabpdec.distributed.context import DistContext
from megabpdec.training.setup import prepare

PLAIN = "decoder.layers=0 objective.hide=none"
LONGER = "data.seq_len=70 model.max_positions=70"
CASES = {
    "nsp": f"data.format=segment-pair objective.pair=nsp {LONGER}",
    "sop": f"data.format=sentence-pair objective.pair=sop {PLAIN} {LONGER}",
    "emd": "decoder.kind=emd objective.rate=0.3",
    "permutation": f"objective.kind=permutation {PLAIN}",
    "causal": f"objective.kind=causal {PLAIN}",
    "backward": f"objective.kind=causal objective.direction=backward {PLAIN}",
    "two-way": "objective.kind=causal objective.direction=both",
    "prefix": f"objective.kind=prefix {PLAIN}",
    "span": f"objective.kind=span data.format=full-sentences {PLAIN}",
    "cm3": f"objective.kind=cm3 objective.most_spans=2 {PLAIN}",
    "cross": "objective.kind=span decoder.kind=cross objective.rate=0.3",
    "ul2": "decoder.kind=cross objective.mixture={span:\t3,prefix:\t{mode_token:\t<extra_id_11>}}",
    "mixture": "objective.most_spans=2 objective.mixture={mlm:\t3,permutation,causal,prefix,span,cm3}",
}


def words(settings):
    """A tab stands for a space inside a value."""
    return [word.replace("\t", " ") for word in settings.split(" ") if word]


def prepared(trainings, settings):
    return prepare(load_config("tiny", [*trainings.settings, *words(settings)]), DistContext())
