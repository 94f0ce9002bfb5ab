"""Writes one small example of each stored format, as this release does, for later releases to open.

    python tests/stored/make.py /an/empty/folder

Copy what it leaves to a new folder beside this file. The files record that folder's path, so choose a plain one.
"""

import json
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

WORDS = ["a", "the", "cat", "dog", "bird", "sees", "hears", "finds", "small", "old", "here", "today"]
MINE = """
extends: tiny
data: {train: data, split: "90,10", seq_len: 32, format: segment-pair}
model: {family: bert, layers: 1, hidden: 16, heads: 2, mlp: 16, max_positions: 32, dropout: 0.1}
objective: {pair: nsp, unit: word}
train: {steps: 6, global_batch: 8, precision: fp32, validate_every: 3, validate_rows: 8}
optimizer: {warmup: 1}
"""
# Each property that one model can have at once, with another value than its family's.
ODD = """
extends: tiny
data: {train: data, split: "90,10", seq_len: 32}
model: {export_as: none, layers: 4, hidden: 16, heads: 4, kv_heads: 2, mlp: 16, dropout: 0.1,
  norm: rms_norm, norm_eps: 1e-4, embedding_norm: false, first_attention_norm: true, activation: silu,
  attention_bias: true, mlp_bias: true, lm_head_bias: true, logit_bias: false, token_types: 2,
  rope_theta: 777, local_rope_theta: 55, window: 6, layer_types: [local, global], embedding_size: 8,
  lm_head: two_layer, lm_head_size: 12, head_activation: relu, tie_embeddings: false,
  layer_groups: 1, layers_per_group: 2}
decoder: {layers: 1}
train: {steps: 6, global_batch: 8, precision: fp32, validate_every: 3, validate_rows: 8}
"""
# It stops in its first phase, whose last epoch is cut for the second.
PHASED = """
extends: tiny
data: {train: data, split: "90,10", seq_len: 16}
model: {layers: 1, hidden: 16, heads: 2, mlp: 16, dropout: 0.1}
decoder: {layers: 1}
objective:
  mixture: {low: {kind: mlm, share: 3, head: low}, high: {kind: mlm, rate: 0.5, head: high, distill: false}}
  export_head: low
distill: {teacher: run/checkpoints/step-00000003}
train: {global_batch: 6, initial_batch: 2, batch_rampup: 2, precision: fp32, validate_every: 1, validate_rows: 8}
optimizer: {name: muon, warmup: 30 tokens}
checkpoint: {keep: 1, keep_best: 1}
phases:
  short: {train: {tokens: 250}}
  long: {data: {seq_len: 32}, model: {rope_theta: 777}, train: {epochs: 1}, optimizer: {schedule: 1-sqrt}}
"""
DETECTION = """
extends: tiny
data: {train: data, split: "90,10", seq_len: 32}
model: {family: deberta, export_as: none, layers: 2, hidden: 16, heads: 4, head_dim: 6, mlp: 16, dropout: 0.1,
  max_positions: 32, positions: learned, scale_attention: false, scale_logits: true, relative_terms: [bias, c2p, p2c],
  relative_buckets: 6, relative_distance: 12, share_relative_projections: false, conv_kernel: 3, conv_activation: tanh}
objective: {kind: rtd, discriminator_weight: 20}
generator: {layers: 2, hidden: 8}
decoder: {kind: emd}
train: {steps: 6, global_batch: 8, precision: fp32, validate_every: 3, validate_rows: 8}
"""
STUDY = """
base: mine.yaml
arms: {bpdec: }
seeds: [1]
equal: tokens
tasks: {classify: {train.steps: 2}}
probe: {rows: 8, valid_rows: 8, epochs: 1}
"""


def write_inputs():
    draw = random.Random(0)
    texts = [[" ".join(draw.choices(WORDS, k=draw.randint(3, 7))) for _ in range(4)] for _ in range(40)]
    Path("text.jsonl").write_text("".join(json.dumps(sentences) + "\n" for sentences in texts))
    Path("classify").mkdir()
    for split, some in (("train", texts[:24]), ("dev", texts[24:])):
        rows = [f"{sentences[0]},{'cat' in sentences[0]}\n" for sentences in some]
        Path(f"classify/{split}.csv").write_text("".join(["text,label\n", *rows]))
    Path("mine.yaml").write_text(MINE.lstrip())
    Path("odd.yaml").write_text(ODD.lstrip())
    Path("phased.yaml").write_text(PHASED.lstrip())
    Path("detection.yaml").write_text(DETECTION.lstrip())
    Path("study.yaml").write_text(STUDY.lstrip())


def megabpdec(line, *launcher):
    subprocess.run([sys.executable, *launcher, "-m", "megabpdec", *line.split()], check=True)


def stop_halfway(config, folder, expected, *launcher):
    """Also writes the metrics that resuming the run must give."""
    megabpdec(f"train {config} run.dir={folder} run.stop_step=3", *launcher)
    shutil.copytree(folder, "finished")
    megabpdec(f"train {config} run.dir=finished")
    Path("finished/metrics.jsonl").rename(expected)
    shutil.rmtree("finished")


def main():
    os.chdir(sys.argv[1])
    write_inputs()
    megabpdec("tokenizer text.jsonl --kind wordpiece --vocab-size 56 --output tokenizer")
    megabpdec("preprocess text.jsonl --tokenizer tokenizer --output data")
    stop_halfway(
        "mine.yaml", "run", "expected.jsonl", "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"
    )
    stop_halfway("odd.yaml", "odd", "odd.expected.jsonl")
    stop_halfway("phased.yaml", "phased", "phased.expected.jsonl")
    stop_halfway("detection.yaml", "detection", "detection.expected.jsonl")
    megabpdec("finetune classify --model run --data classify --output tuned train.steps=2")
    megabpdec("ablate study.yaml --data classify --output study")
    megabpdec("compare run tuned tasks=classify classify.train.steps=2 seeds=1,2 --data classify --output compared")
    shutil.copytree("run", "scored")
    megabpdec("score scored tasks=mlm mlm.data.path=text.jsonl")
    logs = [path for name in ("tensorboard", "*.log", ".*lock", "report.html") for path in Path().rglob(name)]
    for path in [*logs, *Path("study").glob("*/*/checkpoints")]:
        shutil.rmtree(path, ignore_errors=True) if path.is_dir() else path.unlink(missing_ok=True)


if __name__ == "__main__":
    main()
