"""A dense reference for every objective: one sequence at a time, in written order, with square attention masks.

It takes only the text and the random choices from a batch, and shares no code with the model. Which biases, norms and
head layers there are, and how many key heads, it reads from the weights.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from transformers.models.deberta_v2.modeling_deberta_v2 import make_log_bucket_position
from transformers.models.t5.modeling_t5 import T5Attention

NO_LABEL = -100


class Design(NamedTuple):
    """What the reference computes. It is stated again here, so that a mistake in the model's table shows."""

    pre_norm: bool = False
    rms_norm: bool = False
    activation: Callable = F.gelu
    head_activation: Callable = F.gelu
    gated: bool = False
    theta: float | None = None  # None: no RoPE
    local_theta: float | None = None
    radii: tuple = ()  # for each encoder layer, how far a query sees. None is any distance
    weights_of: tuple = ()  # for each encoder layer, the layer whose weights it uses
    terms: tuple = ()  # of relative positions
    bucket: Callable | None = None  # given the query's position minus the key's, and whether attention is causal
    scales_scores: bool = True
    scales_logits: bool = False
    conv_activation: Callable = F.gelu


def tanh_gelu(x):
    return F.gelu(x, approximate="tanh")


def t5_buckets(buckets, max_distance):
    return lambda distance, causal: T5Attention._relative_position_bucket(-distance, not causal, buckets, max_distance)


def deberta_buckets(buckets, max_distance):
    def bucket(distance, causal):
        span = buckets or max_distance
        found = make_log_bucket_position(distance, buckets, max_distance).long() if buckets else distance
        return (found + span).clamp(0, 2 * span - 1)

    return bucket


_MODERN = Design(pre_norm=True, gated=True, theta=10_000)
_EUROBERT = _MODERN._replace(rms_norm=True, activation=F.silu)
DESIGNS = {
    "bert": Design(),
    "distilbert": Design(),
    "megatron": Design(pre_norm=True),
    "modern": _MODERN,
    "eurobert": _EUROBERT,
    "ultrabert": _EUROBERT._replace(head_activation=tanh_gelu, theta=2_560_000, local_theta=10_000),
    "albert": Design(activation=tanh_gelu, head_activation=tanh_gelu, weights_of=(0,) * 12),
    "electra": Design(),
    "deberta": Design(terms=("c2p", "p2c"), bucket=deberta_buckets(256, 512)),
    "mpnet": Design(terms=("bias",), bucket=t5_buckets(32, 128)),
    "t5": Design(
        pre_norm=True,
        rms_norm=True,
        activation=F.relu,
        terms=("bias",),
        bucket=t5_buckets(32, 128),
        scales_scores=False,
        scales_logits=True,
    ),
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


class Distillation(NamedTuple):
    teacher: Callable  # a `transformers` model
    weight: float
    temperature: float

    def divergence(self, sequence, logits, tokens):
        """KL(teacher || student), summed over the targets. The teacher predicts only the first `tokens` ids."""
        inputs = {"input_ids": torch.tensor([sequence["input_ids"]])}
        if getattr(self.teacher.config, "type_vocab_size", 0) > 1:
            inputs["token_type_ids"] = torch.tensor([sequence["token_type_ids"]])
        with torch.no_grad():
            wanted = (self.teacher(**inputs).logits[0, :, :tokens] / self.temperature).softmax(-1)
        found = (logits / self.temperature).log_softmax(-1)[:, :tokens]
        is_target = torch.tensor(sequence["labels"]) != NO_LABEL
        return F.kl_div(found[is_target], wanted[is_target], reduction="sum")


class Dense:
    def __init__(self, architecture, tokenizer, weights, design=None, distillation=None):
        self.architecture, self.tokenizer, self.distillation = architecture, tokenizer, distillation
        self.design = design or DESIGNS[architecture.family]
        self.weights = {name: weight.clone().requires_grad_() for name, weight in weights.items()}

    def linear(self, name, x):
        return F.linear(x, self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias"))

    def norm(self, name, x):
        if f"{name}.weight" not in self.weights:
            return x
        weight, bias = self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias")
        if self.design.rms_norm:
            return weight * x / (x.square().mean(-1, keepdim=True) + self.architecture.norm_eps).sqrt()
        return F.layer_norm(x, weight.shape, weight, bias, self.architecture.norm_eps)

    def embed(self, ids, types=None):
        x = self.weights["embeddings.words.weight"][torch.as_tensor(ids)]
        if "embeddings.positions.weight" in self.weights:
            x = x + self.weights["embeddings.positions.weight"][self.architecture.position_offset :][: len(x)]
        if "embeddings.types.weight" in self.weights:
            x = x + self.weights["embeddings.types.weight"][torch.tensor(types or [0])]
        x = self.norm("embeddings.norm", x)
        return self.linear("embeddings.projection", x) if "embeddings.projection.weight" in self.weights else x

    def rotate(self, x, base):
        half = x.shape[-1] // 2
        angles = torch.arange(x.shape[1])[:, None] * (1 / base ** (torch.arange(0, 2 * half, 2) / (2 * half)))
        cos, sin, first, second = angles.cos().double(), angles.sin().double(), x[..., :half], x[..., half:]
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)

    def attend(self, name, queries, keys, mask, radius=None):
        width, heads = self.weights[f"{name}.output.weight"].shape[1], self.architecture.heads

        def by_head(x):
            x = x.unflatten(-1, (-1, width // heads)).transpose(0, 1)
            return x[[head * len(x) // heads for head in range(heads)]]

        def project(x):
            projected = self.linear(f"{name}.qkv", x)
            return [by_head(part) for part in (projected[:, :width], *projected[:, width:].chunk(2, -1))]

        query, (_, key, value) = project(queries)[0], project(keys)
        if radius is not None:
            mask = mask & ((torch.arange(len(queries))[:, None] - torch.arange(len(keys))).abs() <= radius)
        if self.design.theta and "cross" not in name:
            theta = self.design.theta if radius is None else self.design.local_theta
            query, key = self.rotate(query, theta), self.rotate(key, theta)
        products, bias, terms = [query @ key.mT], 0, () if "cross" in name else self.design.terms
        if terms:
            stack = name.split(".")[0]
            shared, own = f"{stack}.0.attention.relative", f"{name}.relative"
            distances = torch.arange(len(queries))[:, None] - torch.arange(len(keys))
            buckets = self.design.bucket(distances, stack == "decoder" and self.architecture.decoder_kind == "cross")
        if "bias" in terms:
            bias = self.weights[f"{shared}.head_bias.weight"][buckets].permute(2, 0, 1)
        for term, part, index, equation, content in (
            ("c2p", "key", 1, "hqd,hqkd->hqk", query),
            ("p2c", "query", 0, "hkd,hqkd->hqk", key),
        ):
            if term in terms:
                table = self.norm(f"{shared}.embeddings.norm", self.weights[f"{shared}.embeddings.table.weight"])
                has_own = f"{own}.{part}.weight" in self.weights
                vectors = by_head(self.linear(f"{own}.{part}", table)) if has_own else project(table)[index]
                products.append(torch.einsum(equation, content, vectors[:, buckets]))
        scale = (len(products) * query.shape[-1]) ** -0.5 if self.design.scales_scores else 1
        scores = (sum(products) * scale + bias).masked_fill(~mask, -1e300)
        return self.linear(f"{name}.output", ((scores.softmax(-1) * mask) @ value).transpose(0, 1).flatten(1))

    def convolve(self, x, keys, mask, outputs):
        """Each token's own copy of the sequence has zeros for the tokens that it doesn't see."""
        is_itself = torch.eye(len(x), dtype=torch.bool)[..., None]
        copies = torch.where(is_itself, x[:, None], keys * mask.expand(len(x), -1)[..., None])
        weight, bias = self.weights["encoder.0.conv.weight"], self.weights["encoder.0.conv.bias"]
        convolved = F.conv1d(copies.mT, weight, bias, padding="same").diagonal(0, 0, 2).T
        return self.norm("encoder.0.conv.norm", outputs + self.design.conv_activation(convolved))

    def mlp(self, name, x):
        wide = self.linear(f"{name}.up", x)
        activate = self.design.activation
        wide = activate(wide.chunk(2, -1)[0]) * wide.chunk(2, -1)[1] if self.design.gated else activate(wide)
        return self.linear(f"{name}.output", wide)

    def residual(self, name, x, part):
        if self.design.pre_norm:
            return x + part(self.norm(f"{name}_norm", x))
        return self.norm(f"{name}_norm", x + part(x))

    def block(self, name, x, keys, mask, source=None):
        radius, (stack, index) = None, name.split(".")
        if stack == "encoder" and self.design.radii:
            radius = self.design.radii[int(index)]
        if stack == "encoder" and self.design.weights_of:
            name = f"encoder.{self.design.weights_of[int(index)]}"
        keys = self.norm(f"{name}.attention_norm", keys) if self.design.pre_norm else keys
        x = self.residual(f"{name}.attention", x, lambda x: self.attend(f"{name}.attention", x, keys, mask, radius))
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
            second_to_last, asked = content, query
            content, query = both_streams(f"encoder.{layer}", sees, prediction_sees)
            if f"encoder.{layer}.conv.weight" in self.weights:
                content = self.convolve(second_to_last, second_to_last, sees, content)
                query = self.convolve(asked, second_to_last, prediction_sees, query)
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

        is_exported = (objective.head or "default") not in architecture.lm_heads[1:]
        head = "head" if is_exported else f"head.extra_{objective.head or 'default'}"
        for dense in (f"{head}.dense", f"{head}.second_dense"):
            if f"{dense}.weight" in self.weights:
                read = self.design.head_activation(self.linear(dense, read))
        matrix = self.weights.get(f"{head}.vocabulary.weight", self.weights["embeddings.words.weight"])
        read = self.norm(f"{head}.norm", read) / (read.shape[1] ** 0.5 if self.design.scales_logits else 1)
        logits = F.linear(read, matrix, self.weights.get(f"{head}.vocabulary.bias"))
        loss = F.cross_entropy(logits, torch.tensor(labels), reduction="sum")
        if self.distillation and objective.distill:
            _, weight, temperature = self.distillation
            divergence = self.distillation.divergence(sequence, logits, self.tokenizer.vocab_size)
            loss = (1 - weight) * loss + weight * temperature**2 * divergence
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
