import numpy as np

def dropout(
    values: np.ndarray,
    out: np.ndarray,
    token_seeds: np.ndarray,
    site_seeds: np.ndarray,
    threshold: int,
    scale: float,
    threads: int,
) -> None: ...
def instruction_sets() -> list[tuple[str, bool]]: ...
def is_amd() -> bool: ...
def matmul(
    kernel: str, left: np.ndarray, right: np.ndarray, addend: np.ndarray | None, out: np.ndarray, threads: int
) -> None: ...
def attend(
    kernel: str,
    tensors: list[np.ndarray],
    lse: np.ndarray,
    cu_seqlens_q: np.ndarray,
    cu_seqlens_k: np.ndarray,
    order: np.ndarray | None,
    starts: np.ndarray | None,
    limits: np.ndarray,
    token_seeds: np.ndarray | None,
    site_seeds: np.ndarray | None,
    threshold: int,
    dropout_scale: float,
    threads: int,
    softmax_scale: float,
    relative: tuple[object, ...] | None,
) -> None: ...
def layer_norm(
    kernel: str,
    values: np.ndarray,
    grad_out: np.ndarray | None,
    out: np.ndarray,
    weight: np.ndarray,
    bias: np.ndarray | None,
    epsilon: float,
    subtracts_mean: bool,
    threads: int,
    /,
) -> np.ndarray: ...
