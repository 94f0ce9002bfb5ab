"""What is known of a model besides its weights. A run keeps its source's, so that an export can pass it on."""

from typing import Annotated, Any

from pydantic import BaseModel, StringConstraints

# An export writes under these names, so they can't lead out of its folder or pass for code.
NOTICE = r"^(LICEN[CS]E|NOTICE|COPYING)[\w-]*(\.(txt|md|rst))?$"
MODULE_FILE = r"^([\w-]+/config|modules|config_sentence_transformers|sentence_[\w-]+_config)\.json$"


class Provenance(BaseModel):
    trained_length: int | None = None  # the longest input that it was trained on
    name: str | None = None  # on the Hub, or else of its folder; never a path
    base_models: list[str] = []  # on the Hub: the model itself, or else those that its card names
    license: dict[str, str | list[str]] = {}  # its card's `license`, `license_name` and `license_link`
    notices: dict[Annotated[str, StringConstraints(pattern=NOTICE)], str] = {}  # the texts of such files as LICENSE
    classifier: dict[str, str | float] = {}  # what its config.json says of a task's head
    modules: dict[Annotated[str, StringConstraints(pattern=MODULE_FILE)], Any] = {}  # sentence-transformers' files

    def length_after(self, seq_len: int) -> int:
        """The trained length, once a run has trained the model at `seq_len`."""
        return max(seq_len, self.trained_length or 0)
