"""A user's own objective: a function from one sequence to an `Example`."""

import math

import numpy as np

from megabpdec import _native
from megabpdec.config import Config
from megabpdec.config.schema import Member
from megabpdec.data.rows import Rows
from megabpdec.data.tokenizer import Tokenizer
from megabpdec.errors import UserError
from megabpdec.objectives.example import Example, add_example, length_of
from megabpdec.own_code import blamed_on, import_named


class OwnObjective:
    def __init__(self, member: Member, config: Config, tokenizer: Tokenizer) -> None:
        self._member, self._tokenizer, self._seed = member, tokenizer, config.run.seed
        self._is_written = config.decoder.kind == "cross"
        self._function = import_named(member.kind, "objective.kind")

    def add(self, draft: _native.Draft, context: _native.Context, rows: Rows) -> None:
        for ids, positions, sample, key in zip(rows.ids, rows.positions, rows.samples, rows.keys, strict=True):
            starts = np.flatnonzero(positions == 0).tolist()
            for start, end in zip(starts, [*starts[1:], int(np.count_nonzero(positions >= 0))], strict=False):
                draft.text += end - start
                generator = np.random.default_rng([self._seed, key, start])
                with blamed_on(self._member.kind):
                    example = self._function(ids[start:end].astype(np.int64), generator, self._tokenizer)
                try:
                    self._check_size(example, end - start)
                    add_example(draft, context, example, sample, start, self._is_written)
                except ValueError as error:
                    raise UserError(f"Can't train on what {self._member.kind} returned: {error}.") from None

    def _check_size(self, example: object, length: int) -> None:
        if not isinstance(example, Example):
            raise ValueError(f"it is a {type(example).__name__}, not a megabpdec.Example")
        if (made := length_of(example)) > math.floor(length * self._member.growth):
            raise ValueError(f"it made {made} tokens of {length}. Raise objective.growth to the most that it adds")
