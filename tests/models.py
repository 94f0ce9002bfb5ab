import torch

from megabpdec.model.network import TIED, Model
from megabpdec.model.weights import shapes
from megabpdec_kernels.attention.torch_attention import torch_attention


def rough_weights(architecture, dtype=torch.float64):
    """Random norms and biases too, since ones and zeros would hide a mix-up."""
    generator = torch.Generator().manual_seed(0)
    return {
        name: 0.2 * torch.randn(shape, generator=generator, dtype=dtype) + name.endswith("norm.weight")
        for name, shape in shapes(architecture).items()
    }


def model_with(architecture, weights, **options):
    model = Model(architecture, torch_attention, **options)
    state = {name: torch.nn.Parameter(weight.clone()) for name, weight in weights.items()}
    model.load_state_dict(state | {alias: state[name] for alias, name in TIED.items()}, assign=True)
    return model
