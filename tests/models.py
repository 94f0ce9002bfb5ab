"""Building a model for a test, without a run."""

import torch

from megabpdec.model.architecture import new_encoder
from megabpdec.model.decoders import for_pretraining
from megabpdec.model.detection import build_model
from megabpdec.model.init import shapes
from megabpdec_kernels.attention.torch_attention import torch_attention


def rough_weights(architecture, dtype=torch.float64):
    """Random norms and biases too, since ones and zeros would hide a mix-up."""
    generator = torch.Generator().manual_seed(0)
    return {
        name: 0.2 * torch.randn(shape, generator=generator, dtype=dtype) + name.endswith("norm.weight")
        for name, shape in shapes(architecture).items()
    }


def model_with(architecture, weights, attend=torch_attention, **options):
    model = build_model(architecture, attend, **options)
    model.assign({name: torch.nn.Parameter(weight.clone()) for name, weight in weights.items()})
    return model


def architecture_for(config, vocab_size=30522, pad_id=0):
    """What `train` builds from this config when it starts from random weights."""
    encoder = new_encoder(config.model, config.data.seq_len, vocab_size, pad_id)
    return for_pretraining(encoder, config.model, config)
