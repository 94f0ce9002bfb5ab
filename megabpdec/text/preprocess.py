"""The preprocessing job: a corpus, or one shard of it, becomes a dataset."""

import hashlib
import logging
import sys
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from megabpdec import __version__
from megabpdec.data.indexed import read_metadata
from megabpdec.data.tokenizer import Tokenizer
from megabpdec.text.corpus import TextFiles
from megabpdec.text.draft import claim_draft, load_bookmark
from megabpdec.text.encode import Encoder, Tally, require_tokens
from megabpdec.text.outputs import SUFFIXES, is_ours, require_free
from megabpdec.text.progress import InputProgress
from megabpdec.text.workers import Workers
from megabpdec.text.writer import DatasetWriter, describe_dataset, token_dtype

log = logging.getLogger(__name__)

SECONDS_BETWEEN_BOOKMARKS = 2.0


@dataclass(frozen=True)
class Job:
    corpus: TextFiles
    tokenizer: Tokenizer
    split_sentences: bool = False
    workers: int = 1

    @cached_property
    def digest(self) -> str:
        """The same for all shards of a job, and different whenever their contents or borders could be."""
        if self.corpus.has_pipe:
            return uuid.uuid4().hex
        paths = [Path(source.name) for source in self.corpus.sources]
        files = [(path.name, status.st_size, status.st_mtime_ns) for path in paths for status in [path.stat()]]
        reading = replace(self.corpus.reading, skip_bad=False)  # a job that a bad record stopped can go on
        versions = (__version__, sys.version_info[:2])
        identity = (files, reading, self.split_sentences, self.tokenizer.fingerprint, versions)
        return hashlib.sha256(repr(identity).encode()).hexdigest()[:16]

    def require_free(self, prefix: Path, overwrite: bool) -> None:
        require_free(prefix, (Path(source.name) for source in self.corpus.sources), overwrite)


def preprocess(job: Job, prefix: Path, overwrite: bool = False) -> Tally:
    job.require_free(prefix, overwrite)
    return _write(job, prefix, overwrite, is_shard=False)


def preprocess_shard(
    job: Job, prefix: Path, overwrite: bool, show_progress: bool = True, poll: Callable[[], None] = lambda: None
) -> Tally:
    """A finished shard of the same job is kept, so all tasks can be run again. `poll` may raise to stop."""
    metadata = read_metadata(prefix)
    if metadata.get("shard", {}).get("job") == job.digest and all(is_ours(prefix, suffix) for suffix in SUFFIXES):
        if show_progress:
            log.info("%s is already finished.", prefix)
        return Tally.from_json(metadata["counts"])
    job.require_free(prefix, overwrite)
    return _write(job, prefix, overwrite, is_shard=True, show_progress=show_progress, poll=poll)


def _write(
    job: Job,
    prefix: Path,
    overwrite: bool,
    is_shard: bool,
    show_progress: bool = True,
    poll: Callable[[], None] = lambda: None,
) -> Tally:
    encoder = Encoder(job.tokenizer, job.corpus.reading, job.split_sentences)
    with Workers(encoder, job.workers) as workers, claim_draft(prefix) as folder:
        bookmark = load_bookmark(folder, job.digest)
        with (
            DatasetWriter(folder, token_dtype(job.tokenizer), bookmark.sizes) as writer,
            InputProgress("Tokenizing", job.corpus.size, show_progress) as progress,
        ):
            last_saved = time.monotonic()
            for placed, block, tally in workers.encode(job.corpus.chunks(after=bookmark.address)):
                writer.append(block)
                bookmark.tally.add(tally)
                if time.monotonic() - last_saved >= SECONDS_BETWEEN_BOOKMARKS and not job.corpus.has_pipe:
                    bookmark.address, bookmark.sizes = placed.address, writer.sync()
                    bookmark.save(folder)
                    last_saved = time.monotonic()
                progress.update(placed.progress)
                poll()

            metadata = describe_dataset(job.tokenizer) | {"counts": bookmark.tally.to_json()}
            if is_shard:
                metadata["shard"] = {"job": job.digest, **job.corpus.shard._asdict()}
            else:
                require_tokens(bookmark.tally)
            writer.publish(prefix, metadata, lambda: job.require_free(prefix, overwrite))
    return bookmark.tally
