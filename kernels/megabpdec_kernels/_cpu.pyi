import numpy as np

def dropout(
    values: np.ndarray, out: np.ndarray, token_keys: np.ndarray, site_keys: np.ndarray, threshold: int, scale: float
) -> None: ...
