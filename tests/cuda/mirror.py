"""Real numbers on the stand-in. Each eager operator goes through CUDA's code, then runs on the CPU in the same memory.

Compiled kernels don't pass through here, so a mirrored run must be eager.
"""

from itertools import compress

import torch
from torch._decomp import decomposition_table
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten

from tests.cuda.standin import LIBRARY

aten = torch.ops.aten
# In half precision CUDA keeps these operators' statistics in fp32, and the CPU doesn't.
IN_FP32 = {aten.native_layer_norm, aten.native_layer_norm_backward}
CUDA_ONLY = {aten._fused_rms_norm_backward}  # on the CPU, these are computed from simpler operators
WITHOUT_VALUES = {aten._unsafe_view, aten.record_stream, aten.resize_, aten.set_}


def mirror():
    """For the rest of this process, in this thread and in autograd's."""
    from megabpdec_kernels.attention import triton_attention as module

    LIBRARY.standin_keep_values()
    _Mirror().__enter__()
    launch = module.triton_attention

    def attend(*arguments):
        leaves, structure = tree_flatten(arguments)
        return _Attention.apply(launch, structure, *leaves)

    module.triton_attention = attend


def on_host(value):
    """A tensor on the CPU that shares the memory of this one."""
    if isinstance(value, torch.device) and value.type == "cuda":
        return torch.device("cpu")
    if isinstance(value, torch.Generator) and value.device.type == "cuda":
        return None
    if not _is_on_device(value):
        return value
    storage = value.untyped_storage()
    if not storage.nbytes():
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype)
    shared = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), torch.device("cpu"), storage.nbytes())
    return torch.empty(0, dtype=value.dtype).set_(shared, value.storage_offset(), value.shape, value.stride())


class _Mirror(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if not _computes(operator):
            return operator(*args, **kwargs)
        if not any(map(_is_on_device, tree_leaves((args, kwargs)))):
            return operator(*args, **kwargs)
        LIBRARY.standin_rehearse(True)
        try:
            results = operator(*args, **kwargs)
        finally:
            LIBRARY.standin_rehearse(False)
        args, kwargs = tree_map(on_host, (args, kwargs))
        if operator.overloadpacket in IN_FP32:
            args = tree_map(_widened, args)
        compute = decomposition_table[operator] if operator.overloadpacket in CUDA_ONLY else operator
        return tree_map(_filled, results, compute(*args, **kwargs))


def _computes(operator):
    is_view = operator.is_view or torch.Tag.inplace_view in operator.tags
    allocates = "empty" in operator.name()
    return operator.namespace == "aten" and not (is_view or allocates or operator.overloadpacket in WITHOUT_VALUES)


def _is_on_device(value):
    if isinstance(value, torch.device):
        return value.type == "cuda"
    return isinstance(value, torch.Tensor) and value.is_cuda


def _widened(value):
    return value.float() if isinstance(value, torch.Tensor) and value.dtype in (torch.half, torch.bfloat16) else value


def _filled(result, values):
    if not isinstance(result, torch.Tensor):
        return values
    if result.shape != values.shape:  # as from `nonzero`, whose kernel found nothing
        result.resize_(values.shape)
    if result.data_ptr() != values.data_ptr():
        on_host(result).copy_(values)
    return result


class _Attention(torch.autograd.Function):
    """Launches the Triton kernels, forward and backward, and gives the results of the C++ ones."""

    @staticmethod
    def forward(ctx, launch, structure, *leaves):
        from megabpdec_kernels.attention.cpu_attention import cpu_attention

        needed = ctx.needs_input_grad[2:]
        leaves = [leaf.detach().requires_grad_() if need else leaf for leaf, need in zip(leaves, needed, strict=True)]
        ctx.inputs, arguments = list(compress(leaves, needed)), tree_unflatten(leaves, structure)
        with torch.enable_grad():
            ctx.launched = launch(*arguments)
            ctx.computed = cpu_attention(*tree_map(_copied, arguments)).to(leaves[0].device)
        return ctx.computed.detach()

    @staticmethod
    def backward(ctx, gradient):
        torch.autograd.grad(ctx.launched, ctx.inputs, gradient)
        gradients = iter(torch.autograd.grad(ctx.computed, ctx.inputs, gradient))
        return tuple(next(gradients) if need else None for need in ctx.needs_input_grad)


def _copied(value):
    return value.cpu() if isinstance(value, torch.Tensor) else value
