from typing import Any

import numpy as np

def site_keys(seed: int, site: int, groups: int, places: int) -> np.ndarray: ...
def locate_samples(
    samples: np.ndarray, weights: list[int], row_counts: list[int], seed: int
) -> tuple[np.ndarray, np.ndarray]: ...

class Framing:
    def __init__(
        self, cls: int, sep: int, pad: int, vocab_size: int, length: int, separate_documents: bool
    ) -> None: ...

class RowReader:
    def __init__(
        self, tokens: np.ndarray, lengths: np.ndarray, pointers: np.ndarray, boundaries: np.ndarray, framing: Framing
    ) -> None: ...
    def index(self, first_document: int, end_document: int) -> np.ndarray: ...
    def read(self, starts: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]: ...

class Masking:
    def __init__(
        self,
        rate: float,
        mask_share: float,
        random_share: float,
        hide: str,
        unmask: list[float],
        mix: float,
        mix_by: str,
        mask_id: int,
        pad_id: int,
        is_special: list[bool],
        seed: int,
    ) -> None: ...

class Masker:
    def __init__(self, masking: Masking) -> None: ...
    def mask(
        self, ids: np.ndarray, positions: np.ndarray, samples: np.ndarray, tokens: int, targets: int, multiple: int
    ) -> dict[str, Any]: ...
