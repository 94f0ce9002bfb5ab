# TEMP-SHIM
from megabpdec.readers.records import find_key  # noqa: F401
