"""Compiles the kernels for a GPU that isn't there, and reads their machine code.

It takes the path of a real launch, so Triton sees the same types and alignments. It replaces Triton's
driver, so call it in a process of its own, without TRITON_INTERPRET.
"""

import re
import subprocess
import tempfile
from typing import Any, NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget

from megabpdec_kernels.attention.check import AWKWARD, RADIUS, Case, make_case
from megabpdec_kernels.attention.fused import launch
from megabpdec_kernels.attention.fused.tables import empty_sums, token_terms
from megabpdec_kernels.attention.fused.tiles import choose_tiling
from megabpdec_kernels.attention.operator import AttentionInputs, forward_outputs, joined_backward_outputs
from megabpdec_kernels.attention.reference import scale_for

_INSTRUCTION_BYTES = 16


class Variant(NamedTuple):
    architecture: int
    dtype: torch.dtype
    head_size: int
    dropout: bool
    window: bool = False
    terms: tuple[str, ...] = ()  # relative ones


class Figures(NamedTuple):
    registers: int  # for each thread
    spilled_bytes: int  # for each thread
    shared_bytes: int
    loop_instructions: list[int]  # of each loop over tiles, in the source's order
    tensor_core_opcodes: set[str]
    serialised: bool  # ptxas has put a fence before and a wait after every HGMMA
    atomic_types: set[str]  # what it adds atomically: "integer", "float", both or neither


class _OfflineDriver(NamedTuple):
    """The part of Triton's driver interface that compilation needs."""

    architecture: int

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.architecture, 32)

    def get_current_device(self) -> int:
        return self.architecture  # Triton keeps a target and its kernels for each device

    def get_current_stream(self, device: int) -> None:
        return None


def launches(case: Case) -> tuple[launch.Launch, ...]:
    """The forward and backward launches of a case, in order."""
    query, key, value, varlen, seeds, grad_out, softmax_scale, relative = case
    inputs = AttentionInputs(query, key, value, varlen, seeds, scale_for(query, softmax_scale), relative)
    outputs, gradients = forward_outputs(query), launch.parts_of(joined_backward_outputs(query, key))
    terms = token_terms(inputs)
    backward = launch.backward_launches(inputs, terms, *outputs, grad_out, gradients, empty_sums(inputs))
    return launch.forward_launch(inputs, terms, *outputs), *backward


def compile_case(case: Case, architecture: int) -> dict[str, Any]:
    """Triton's compiled kernels, by name."""
    triton.runtime.driver.set_active(_OfflineDriver(architecture))
    features = case.varlen.window is not None, case.relative is not None
    tiling = choose_tiling(architecture, case.query.dtype, case.query.shape[2], *features)
    return {step.name: step.compile(tiling.of(step.name)) for step in launches(case)}


def measure(variant: Variant) -> dict[str, Figures]:
    dropout, radius = 0.1 * variant.dropout, RADIUS if variant.window else None
    cpu = torch.device("cpu")
    case = make_case(AWKWARD, variant.head_size, variant.dtype, cpu, dropout, radius=radius, terms=variant.terms)
    return {name: _figures(kernel) for name, kernel in compile_case(case, variant.architecture).items()}


def _figures(kernel: Any) -> Figures:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", "--dump-sass", file.name]
        listing = subprocess.run(command, capture_output=True, check=True, text=True).stdout
    [(registers, stack)] = re.findall(r"REG:(\d+) STACK:(\d+)", listing)
    code = re.findall(r"/\*[0-9a-f]{4,}\*/\s+(@\S+ )?(\w+)(.*?);", listing)
    opcodes = [opcode for _, opcode, _ in code]
    loops = [  # a slice is empty unless its branch jumps back
        opcodes[int(operands.split()[-1], 16) // _INSTRUCTION_BYTES : index + 1]
        for index, (predicate, opcode, operands) in enumerate(code)
        # Conditional, in any spelling. On sm_80, a conditional CALL leaves a long loop by skipping its branch.
        if opcode == "BRA" and (predicate or "," in operands or opcodes[index - 1] == "CALL")
    ]
    lengths = [len(loop) for loop in loops if "MUFU" in loop]  # only loops over tiles exponentiate
    on_tensor_cores = {opcode for opcode in opcodes if opcode.endswith("MMA")}
    serialised = 0 < 2 * opcodes.count("HGMMA") <= opcodes.count("WARPGROUP")
    atomics = re.findall(r"\b(?:atom|red)\.\S*add\S*", kernel.asm["ptx"])
    types = {"float" if re.search(r"f(16|32|64)", atomic) else "integer" for atomic in atomics}
    return Figures(int(registers), int(stack), kernel.metadata.shared, lengths, on_tensor_cores, serialised, types)
