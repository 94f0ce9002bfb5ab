"""The job whose steps are counted and timed: `bpdec-base` on 2 devices, with micro-batches of 32 x 512."""

RANKS, MICRO_BATCH_SIZE, LENGTH = 2, 32, 512


def make_text(folder):
    """Full-length samples over a vocabulary of BERT's size. Returns the dataset."""
    from megabpdec.bench.workload import make_synthetic_tokenizer, write_synthetic_dataset

    write_synthetic_dataset(folder / "text", make_synthetic_tokenizer(folder / "tokenizer"), LENGTH)
    return folder / "text"


def base_settings(text, micro_batches=1, zero=1, ranks=RANKS):
    return [
        f"data.train={text}",
        f"data.seq_len={LENGTH}",
        f"parallel.zero={zero}",
        f"train.global_batch={ranks * micro_batches * MICRO_BATCH_SIZE}",
        f"train.micro_batch={MICRO_BATCH_SIZE}",
        "train.precision=bf16",
        "train.compile=true",
        "model.kernels=triton",
    ]
