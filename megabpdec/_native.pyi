"""The C++ extension in csrc/data, whose headers have the comments."""

from numpy import ndarray as Array

def site_seeds(seed: int, site: int, groups: int, size: int) -> Array: ...
def assign_objectives(samples: Array, weights: list[int], block: int, seed: int) -> Array: ...
def turns_taken(samples: int, weights: list[int], /) -> list[int]: ...
def map_file(descriptor: int, size: int) -> Array: ...

class SampleFormat:
    def __init__(
        self,
        cls: int,
        sep: int,
        pad: int,
        vocab_size: int,
        length: int,
        usable: int,
        reserved_per_document: int,
        separate_documents: bool,
    ) -> None: ...

class PairFormat:
    def __init__(self, single_sentences: bool, task: str, short_share: float, max_pairs: int, seed: int) -> None: ...

class Dataset:
    def __init__(
        self,
        tokens: Array,
        lengths: Array,
        pointers: Array,
        boundaries: Array,
        first_document: int,
        end_document: int,
        spread_seed: int | None = None,
    ) -> None: ...
    def index(self, format: SampleFormat, pairs: PairFormat | None) -> Array: ...

class BlendReader:
    def __init__(
        self, datasets: list[Dataset], indices: list[Array], format: SampleFormat, pairs: PairFormat | None
    ) -> None: ...
    def read(self, sources: Array, samples: Array, bounds: Array, seeds: Array) -> tuple[Array, Array, Array]: ...

class Slice:
    def __init__(self, first: int, count: int, low: int, high: int, /) -> None: ...

class Shuffle:
    def __init__(self, start: int, epoch: int, slices: list[Slice], /) -> None: ...

class SourceOrder:
    def __init__(self, id: int, shuffles: list[Shuffle], /) -> None: ...

class Sampler:
    def __init__(self, weights: list[int], sources: list[SourceOrder], seed: int) -> None: ...
    def locate(self, samples: Array) -> tuple[Array, Array, Array, Array]: ...

class Vocabulary:
    def __init__(
        self,
        mask_id: int,
        pad_id: int,
        cls_id: int,
        sep_id: int,
        is_special: list[bool],
        heads: list[int],
        tails: list[int],
    ) -> None: ...

class TargetUnit:
    def __init__(self, kind: str, length_cdf: list[float]) -> None: ...

class Context:
    def __init__(
        self, vocabulary: Vocabulary, seed: int, hide: str, unmask: list[float], mix: float, mix_by: str
    ) -> None: ...

class Sizes:
    def __init__(self, tokens: int, keys: int, targets: int) -> None: ...

class OptionalFields:
    def __init__(self, key_indices: bool, target_inputs: bool, pair_labels: bool, target_terms: bool) -> None: ...

class BatchBuffer:
    term: int
    dataset_tokens: int
    def __init__(self, levels: int, has: OptionalFields, expected: Sizes) -> None: ...
    def add_masked(self, context: Context, sample: int, slot: int, inputs: Array, labels: Array, /) -> None: ...
    def add_ordered(
        self,
        context: Context,
        sample: int,
        slot: int,
        inputs: Array,
        labels: Array,
        positions: Array,
        key_limits: Array,
        /,
    ) -> None: ...
    def add_continued(
        self, context: Context, sample: int, slot: int, source: Array, continuation: Array, /
    ) -> None: ...
    def counts(self, term_names: tuple[str, ...], /) -> dict[str, int]: ...
    def finish(self, min_sizes: Sizes, multiple: int, pad_id: int, max_seqlen: int, /) -> dict[str, Array]: ...

class _Objective:
    def add(self, buffer: BatchBuffer, context: Context, samples: tuple[Array, ...], rate: float, /) -> None: ...

class Masking(_Objective):
    def __init__(self, unit: TargetUnit, mask_share: float, random_share: float) -> None: ...

class Permutation(_Objective):
    def __init__(self, unit: TargetUnit) -> None: ...

class Causal(_Objective):
    def __init__(self, forward: bool, backward: bool) -> None: ...

class Prefix(_Objective):
    def __init__(self, suffix: float) -> None: ...

class SpanCorruption(_Objective):
    def __init__(self, sentinels: list[int], mean_span: float) -> None: ...

class CausalMasking(_Objective):
    def __init__(self, sentinels: list[int], end_of_span: int, span_count_cdf: list[float]) -> None: ...
