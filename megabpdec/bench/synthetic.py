# TEMP-SHIM
from megabpdec.bench.workload import make_data, make_tokenizer

__all__ = ["make_data", "make_tokenizer"]
