# TEMP-SHIM
from megabpdec.convert.hf.classes import to_hf_config  # noqa: F401
