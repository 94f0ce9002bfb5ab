"""What is known of a model besides its weights. A run keeps its source's, so that an export can pass it on."""

from pydantic import BaseModel


class Provenance(BaseModel):
    trained_length: int | None = None  # the longest input that it was trained on
