"""Training without the engine: whole tensors in float64, and optimizers written from their definitions."""

import math
from dataclasses import dataclass

import torch

from megabpdec.model.init import shapes
from megabpdec.objectives.batch import Capacity
from tests.models import model_with
from tests.objectives.cases import prepared


class StableAdamW(torch.optim.Optimizer):
    def __init__(self, groups, betas, eps):
        super().__init__(groups, {"betas": betas, "eps": eps})
        self.all_rms = []

    def step(self):
        for group in self.param_groups:
            (beta1, beta2), eps = group["betas"], group["eps"]
            for weight in group["params"]:
                state, gradient = self.state[weight], weight.grad
                state["step"] = step = state.get("step", 0) + 1
                state["exp_avg"] = beta1 * state.get("exp_avg", 0) + (1 - beta1) * gradient
                state["exp_avg_sq"] = beta2 * state.get("exp_avg_sq", 0) + (1 - beta2) * gradient**2
                m, v = state["exp_avg"] / (1 - beta1**step), state["exp_avg_sq"] / (1 - beta2**step)
                self.all_rms.append((gradient**2 / v.clamp(min=eps**2)).mean().sqrt().item())
                lr = group["lr"] / max(1, self.all_rms[-1])
                weight.data.copy_((1 - lr * group["weight_decay"]) * weight.data - lr * m / (v.sqrt() + eps))


class ExactMuon(torch.optim.Optimizer):
    """Applies Newton-Schulz's polynomial to the singular values themselves."""

    def __init__(self, weights, weight_decay, momentum, ns_steps, rms):
        super().__init__(weights, {})
        self.settings = weight_decay, momentum, ns_steps, rms

    def step(self):
        (group,), (decay, momentum, iterations, rms) = self.param_groups, self.settings
        for weight in group["params"]:
            state = self.state[weight]
            state["momentum_buffer"] = momentum * state.get("momentum_buffer", 0) + (1 - momentum) * weight.grad
            update = (1 - momentum) * weight.grad + momentum * state["momentum_buffer"]
            left, values, right = torch.linalg.svd(update / update.norm().clamp(min=1e-7), full_matrices=False)
            for _ in range(iterations):
                values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
            step = rms * math.sqrt(max(weight.shape)) * (left * values) @ right
            weight.data -= group["lr"] * (step + decay * weight.data)


@dataclass
class Reference:
    initial: dict
    tensors: dict  # the final weights and each optimizer state, by kind and then by name
    losses: list
    norms: list
    optimizers: list

    def distance(self, weights):
        """How far these weights are from the final ones, as a share of the way trained: for the worst matrix."""
        final = self.tensors["weights"]
        matrices = [name for name in final if final[name].ndim > 1]
        return max(((weights[n] - final[n]).norm() / (final[n] - self.initial[n]).norm()).item() for n in matrices)


def muon_matrices(name, weight, architecture):
    """The matrices that are stacked in this weight, or none if Muon leaves it to AdamW."""
    keys = architecture.num_kv_heads * architecture.head_size
    if name.endswith("attention.qkv.weight"):
        return weight.split([architecture.hidden, keys, keys])
    if name.endswith(("mlp.up.weight", "mlp.output.weight", "attention.output.weight")):
        return weight.split(architecture.mlp if ".up." in name else architecture.hidden)
    return ()


def train(trainings, settings, learning_rates, optimizer):
    """`learning_rates` is by step, and omits skipped steps. `optimizer` is a name, or `torch_muon`."""
    run = prepared(trainings, settings)
    config, architecture = run.config.optimizer, run.architecture
    initial = {name: run.start.weights(name).double() for name in shapes(architecture)}
    model = model_with(architecture, initial, dropout=run.config.model.dropout)
    weights = dict(model.named_weights())
    parts = dict.fromkeys(weights, ())
    if "muon" in optimizer:
        parts = {name: muon_matrices(name, weight.data, architecture) for name, weight in weights.items()}

    others = [weight for name, weight in weights.items() if not parts[name]]
    groups = [{"params": [weight], "weight_decay": config.weight_decay * (weight.ndim > 1)} for weight in others]
    adam = StableAdamW if optimizer == "stable_adamw" else torch.optim.AdamW
    optimizers = [adam(groups, betas=config.betas, eps=config.eps)]
    matrices = [part for of_weight in parts.values() for part in of_weight]
    common = {"weight_decay": config.weight_decay, "momentum": config.muon_momentum, "ns_steps": config.muon_iterations}
    if optimizer == "muon":
        optimizers.append(ExactMuon(matrices, rms=config.muon_rms, **common))
    elif optimizer == "torch_muon":
        optimizers.append(torch.optim.Muon(matrices, adjust_lr_fn="match_rms_adamw", **common))

    losses, norms = [], []
    for step, lr in learning_rates.items():
        batch = run.objective(run.train_data.read(run.samples(step)), Capacity(), step)
        model.zero_grad()
        loss = model(batch)["loss"] / batch.counts["targets"]
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), config.clip).item())
        for name in filter(parts.get, parts):
            for part, gradient in zip(parts[name], muon_matrices(name, weights[name].grad, architecture), strict=True):
                part.grad = gradient
        for each in optimizers:
            for group in each.param_groups:
                group["lr"] = lr
            each.step()

    tensors = {"weights": {name: weight.data for name, weight in weights.items()}}
    for name, weight in weights.items():
        states = [optimizers[-1].state[part] for part in parts[name]] or [optimizers[0].state[weight]]
        for kind in states[0].keys() - {"step"}:
            tensors.setdefault(kind, {})[name] = torch.cat([state[kind] for state in states])
    return Reference(initial, tensors, losses, norms, optimizers)
