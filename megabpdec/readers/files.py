# TEMP-SHIM
from megabpdec.readers.labelled import read_json_records, read_lines, read_table  # noqa: F401
