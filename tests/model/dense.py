"""A dense reference for every objective: one sequence at a time, in written order, with square attention masks.

It takes only the text and the random choices from a batch, and shares no code with the model.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F

NO_LABEL = -100


class Design(NamedTuple):
    """What the reference computes. It is stated again here, so that a mistake in the model's table shows."""

    pre_norm: bool = False
    gated: bool = False
    token_types: bool = True
    rope_bases: dict | None = None  # None: no RoPE. Otherwise by layer, for those whose base isn't 10,000


DESIGNS = {
    "bert": Design(),
    "megatron": Design(pre_norm=True),
    "modern": Design(pre_norm=True, gated=True, token_types=False, rope_bases={}),
}


def masks(sequence, objective, tokenizer):
    """Whether the token at i sees the token at j, and whether the prediction made at i does."""
    ids, labels = torch.tensor(sequence["input_ids"]), torch.tensor(sequence["labels"])
    i, j = torch.arange(len(ids))[:, None], torch.arange(len(ids))
    if objective.kind == "permutation":
        framing = torch.tensor([tokenizer.id_of("cls_token"), tokenizer.id_of("sep_token")])
        is_permuted = (labels != NO_LABEL) | torch.isin(ids, framing)
        rank = torch.tensor(sequence["order"]).where(is_permuted, -1)
        assert torch.equal(labels[labels != NO_LABEL], ids[labels != NO_LABEL])
        return rank[j] <= rank[i], rank[j] < rank[i]
    if objective.kind == "mlm" or "decoder_labels" in sequence:
        mask = torch.tensor(sequence["visible"][0]).expand(len(ids), -1)
    elif objective.kind == "causal" and labels[0] == NO_LABEL:
        assert objective.direction != "forward" and torch.equal(labels[1:], ids[:-1])
        mask = j >= i
    else:
        given = 1 if objective.kind in ("causal", "cm3") else int((labels == NO_LABEL).sum())
        assert torch.equal(labels[given - 1 : -1], ids[given:])
        mask = (j <= i) | (j < given)
    return mask, mask


class Dense:
    def __init__(self, architecture, tokenizer, weights, design=None):
        self.architecture, self.tokenizer = architecture, tokenizer
        self.design = design or DESIGNS[architecture.family]
        self.weights = {name: weight.clone().requires_grad_() for name, weight in weights.items()}

    def linear(self, name, x):
        return F.linear(x, self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias"))

    def norm(self, name, x):
        if f"{name}.weight" not in self.weights:
            return x
        weight, bias = self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias")
        return F.layer_norm(x, weight.shape, weight, bias, self.architecture.norm_eps)

    def embed(self, ids, types=None):
        x = self.weights["embeddings.words.weight"][torch.as_tensor(ids)]
        if self.design.rope_bases is None:
            x = x + self.weights["embeddings.positions.weight"][self.architecture.position_offset :][: len(x)]
        if self.design.token_types:
            x = x + self.weights["embeddings.types.weight"][torch.tensor(types or [0])]
        return self.norm("embeddings.norm", x)

    def rotate(self, x, base):
        half = x.shape[-1] // 2
        angles = torch.arange(x.shape[1])[:, None] * (1 / base ** (torch.arange(0, 2 * half, 2) / (2 * half)))
        cos, sin, first, second = angles.cos().double(), angles.sin().double(), x[..., :half], x[..., half:]
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)

    def attend(self, name, queries, keys, mask):
        def heads(x, part):
            projected = self.linear(f"{name}.qkv", x).chunk(3, -1)[part]
            return projected.unflatten(-1, (self.architecture.heads, -1)).transpose(0, 1)

        query, key, value = heads(queries, 0), heads(keys, 1), heads(keys, 2)
        if self.design.rope_bases is not None and "cross" not in name:
            base = self.design.rope_bases.get(name.removesuffix(".attention"), 10_000)
            query, key = self.rotate(query, base), self.rotate(key, base)
        scores = (query @ key.mT / query.shape[-1] ** 0.5).masked_fill(~mask, -1e300)
        return self.linear(f"{name}.output", ((scores.softmax(-1) * mask) @ value).transpose(0, 1).flatten(1))

    def mlp(self, name, x):
        wide = self.linear(f"{name}.up", x)
        wide = F.gelu(wide.chunk(2, -1)[0]) * wide.chunk(2, -1)[1] if self.design.gated else F.gelu(wide)
        return self.linear(f"{name}.output", wide)

    def residual(self, name, x, part):
        if self.design.pre_norm:
            return x + part(self.norm(f"{name}_norm", x))
        return self.norm(f"{name}_norm", x + part(x))

    def block(self, name, x, keys, mask, source=None):
        keys = self.norm(f"{name}.attention_norm", keys) if self.design.pre_norm else keys
        x = self.residual(f"{name}.attention", x, lambda x: self.attend(f"{name}.attention", x, keys, mask))
        if source is not None:
            cross, everything = f"{name}.cross_attention", torch.tensor(True)
            x = self.residual(cross, x, lambda x: self.attend(cross, x, source, everything))
        return self.residual(f"{name}.mlp", x, lambda x: self.mlp(f"{name}.mlp", x))

    def losses(self, sequence, objective):
        """The summed loss of the sequence's targets, and that of its pair label."""
        architecture, ids, labels = self.architecture, sequence["input_ids"], sequence["labels"]
        sees, prediction_sees = masks(sequence, objective, self.tokenizer)
        content = query = self.embed(ids, sequence["token_type_ids"])
        if objective.kind == "permutation":
            query = self.embed([self.tokenizer.id_of("mask_token")] * len(ids))

        def both_streams(name, sees, prediction_sees):
            return self.block(name, content, content, sees), self.block(name, query, content, prediction_sees)

        for layer in range(architecture.layers):
            second_to_last = content
            content, query = both_streams(f"encoder.{layer}", sees, prediction_sees)
        content, query = self.norm("encoder_end.norm", content), self.norm("encoder_end.norm", query)
        encoded, weight = query, torch.tensor(sequence["from_decoder"], dtype=torch.float64)[:, None]

        if architecture.decoder_kind == "emd":
            last = f"encoder.{architecture.layers - 1}"
            query = second_to_last + self.weights[f"{last}.decoder_positions.weight"][: len(ids)]
            query = self.block(last, self.block(last, query, second_to_last, sees), second_to_last, sees)
            read = self.norm("encoder_end.norm", query)
        elif architecture.decoder_kind == "cross":
            labels = sequence["decoder_labels"]
            read = self.embed([self.tokenizer.id_of("cls_token"), *labels[:-1]])
            for layer in range(architecture.decoder_layers):
                read = self.block(f"decoder.{layer}", read, read, torch.ones(len(read), len(read)).tril() > 0, content)
            read = self.norm("head.decoder_norm", read)
        else:
            for layer, visible in enumerate(sequence["visible"][1:]):
                if objective.kind == "mlm":
                    sees = prediction_sees = torch.tensor(visible)
                content, query = both_streams(f"decoder.{layer}", sees, prediction_sees)
            read = weight * self.norm("head.decoder_norm", query) + (1 - weight) * encoded

        read = self.norm("head.norm", F.gelu(self.linear("head.dense", read)))
        logits = F.linear(read, self.weights["embeddings.words.weight"], self.weights["head.vocabulary.bias"])
        loss = F.cross_entropy(logits, torch.tensor(labels), reduction="sum")
        if sequence.get("pair_label", NO_LABEL) == NO_LABEL:
            return loss, None
        pair_logits = self.linear("pair.classifier", self.linear("pair.pooler", encoded[0]).tanh())
        return loss, F.cross_entropy(pair_logits, torch.tensor(sequence["pair_label"]))

    def step_loss(self, sequences, objectives):
        """Each objective's mean loss, weighted by its share, plus the pair task's mean loss."""
        total, pair_losses = 0, []
        for name, objective in objectives.items():
            selected = [sequence for sequence in sequences if sequence.get("objective", name) == name]
            labels = [label for sequence in selected for label in sequence.get("decoder_labels", sequence["labels"])]
            losses = [self.losses(sequence, objective) for sequence in selected]
            share = objective.share / sum(other.share for other in objectives.values())
            total += share * sum(loss for loss, _ in losses) / (len(labels) - labels.count(NO_LABEL))
            pair_losses += [pair_loss for _, pair_loss in losses if pair_loss is not None]
        return total + (sum(pair_losses) / len(pair_losses) if pair_losses else 0)
