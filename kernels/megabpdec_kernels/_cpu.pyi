import numpy as np

def dropout(
    values: np.ndarray,
    out: np.ndarray,
    token_keys: np.ndarray,
    site_keys: np.ndarray,
    threshold: int,
    scale: float,
    threads: int,
) -> None: ...
def attention_kernels() -> list[str]: ...
def attend(
    kernel: str,
    tensors: list[np.ndarray],
    normalisers: np.ndarray,
    query_offsets: np.ndarray,
    key_offsets: np.ndarray,
    limits: np.ndarray,
    token_keys: np.ndarray | None,
    site_keys: np.ndarray | None,
    threshold: int,
    keep_scale: float,
    threads: int,
) -> None: ...
