"""A run's discriminator on its validation data, beside two rules that know only how frequent tokens are.

python -m benchmarks.detection RUN
"""

import sys
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.metrics import average_precision_score, roc_auc_score

from megabpdec.checkpoint.manager import open_checkpoint
from megabpdec.distributed.context import DistContext
from megabpdec.model.detection import build_model
from megabpdec.objectives.batch import Capacity
from megabpdec.training.setup import prepare
from megabpdec_kernels.attention.cpu_attention import cpu_attention

FITTED_TOKENS, VALID_TOKENS, BATCH_TOKENS = 1_000_000, 100_000, 8192
PRIOR_TOKENS = 30  # how strongly a rare token's rate is pulled towards the mean


def corrupted(model, run, dataset, tokens):
    """Yields the discriminator's batches, each with whether its tokens were replaced."""
    seq_len = run.config.data.seq_len
    samples = np.arange(min(dataset.size, tokens // seq_len))
    for some in np.array_split(samples, -(-len(samples) * seq_len // BATCH_TOKENS)):
        yield model.generate(run.valid_objective(dataset.read(some), Capacity()))[1:]


@torch.no_grad()
def main(folder):
    checkpoint = open_checkpoint(Path(folder), None, DistContext())
    run = prepare(checkpoint.metadata.recipe, DistContext(), checkpoint)
    model = build_model(run.architecture, cpu_attention).eval()
    model.assign({name: torch.nn.Parameter(checkpoint.read(name)) for name in model.full_shapes})

    seen, replaced = torch.zeros(2, run.architecture.vocab_size)
    for batch, is_replaced in corrupted(model, run, run.train_data, FITTED_TOKENS):
        seen += batch.input_ids.bincount(minlength=len(seen))
        replaced += batch.input_ids[is_replaced].bincount(minlength=len(seen))
    share = replaced.sum() / seen.sum()
    by_rank = seen.argsort().argsort() * 64 // len(seen)
    rules = {
        "The share of replaced tokens alone": share.expand(len(seen)),
        "The rate among tokens of like frequency": (by_rank.bincount(replaced) / by_rank.bincount(seen).clamp(min=1))[
            by_rank
        ],
        "Each token's own rate": (replaced + PRIOR_TOKENS * share) / (seen + PRIOR_TOKENS),
    }

    ids, labels, logits = [], [], []
    for batch, is_replaced in corrupted(model, run, run.valid_data, VALID_TOKENS):
        hidden = model.run_layers(batch)["tokens"]
        is_text = ~torch.isin(batch.input_ids, torch.tensor(list(run.tokenizer.special_ids)))  # which nothing replaces
        ids.append(batch.input_ids[is_text])
        labels.append(is_replaced[is_text].float())
        logits.append(model.detector(hidden, batch.cu_seqlens, len(hidden))[is_text])
    ids, labels = torch.cat(ids), torch.cat(labels)
    predictions = {name: rates[ids] for name, rates in rules.items()} | {
        "The discriminator": torch.cat(logits).sigmoid()
    }

    print(f"{len(labels):,} tokens, of which {labels.mean():.1%} are replaced\n")
    print("| | Loss | ROC AUC | Average precision |\n|---|---|---|---|")
    for name, probabilities in predictions.items():
        loss = F.binary_cross_entropy(probabilities.clamp(1e-4, 1 - 1e-4), labels)
        auc, precision = roc_auc_score(labels, probabilities), average_precision_score(labels, probabilities)
        print(f"| {name} | {loss:.4f} | {auc:.3f} | {precision:.3f} |")


if __name__ == "__main__":
    main(sys.argv[1])
