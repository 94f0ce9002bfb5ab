# TEMP-SHIM
from megabpdec.bench.results import Side, Work, compare

__all__ = ["Side", "Work", "compare"]
