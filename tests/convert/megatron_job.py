"""Runs megatron-core's own BertModel on 4 CPU ranks: `python megatron_job.py FOLDER` does FOLDER/tasks.json.

A task either saves a random model, in the `torch` and `torch_dist` formats, or loads one. Both write its outputs.
"""

import contextlib
import gc
import json
import multiprocessing
import os
import random
import sys
from argparse import Namespace
from pathlib import Path
from types import SimpleNamespace

os.environ["TORCHDYNAMO_DISABLE"] = "1"

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state, tensor_parallel
from megatron.core.dist_checkpointing.strategies import filesystem_async
from megatron.core.enums import ModelType
from megatron.core.models.bert.bert_layer_specs import bert_layer_local_spec
from megatron.core.models.bert.bert_model import BertModel
from megatron.core.transformer.transformer_config import TransformerConfig

RANKS = 4


def stay_on_the_cpu():
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.synchronize = lambda: None
    torch.Tensor.cuda = lambda self: self
    tracker = SimpleNamespace(fork=contextlib.nullcontext)
    tensor_parallel.get_cuda_rng_tracker = tensor_parallel.layers.get_cuda_rng_tracker = lambda: tracker


def build(args, chunks):
    """As pretrain_bert.py does. One model for each of this rank's virtual stages."""
    stages, stage = args.pipeline_model_parallel_size, parallel_state.get_pipeline_model_parallel_rank()
    same_names = (
        "num_layers hidden_size ffn_hidden_size num_attention_heads layernorm_epsilon "
        "tensor_model_parallel_size pipeline_model_parallel_size"
    )
    config = TransformerConfig(
        **{name: getattr(args, name) for name in same_names.split()},
        bias_activation_fusion=args.bias_gelu_fusion,
        virtual_pipeline_model_parallel_size=chunks if chunks > 1 else None,
        use_cpu_initialization=True,
        pipeline_dtype=torch.float32,
    )
    return [
        BertModel(
            config,
            num_tokentypes=2 * args.bert_binary_head,
            transformer_layer_spec=bert_layer_local_spec,
            vocab_size=args.padded_vocab_size,
            max_sequence_length=args.max_position_embeddings,
            pre_process=(chunk, stage) == (0, 0),
            post_process=(chunk, stage) == (chunks - 1, stages - 1),
            parallel_output=False,
            share_embeddings_and_output_weights=True,
            add_binary_head=args.bert_binary_head,
            vp_stage=chunk if chunks > 1 else None,
        ).eval()
        for chunk in range(chunks)
    ]


def randomize(models):
    """Every tensor differs, norms and biases too. Copies on other ranks get the same values."""
    for chunk, model in enumerate(models):
        for name, parameter in model.named_parameters():
            is_tied = name in ("embedding.word_embeddings.weight", "output_layer.weight")
            place = "words" if is_tied else f"{name} {chunk} {parallel_state.get_pipeline_model_parallel_rank()}"
            shard = parallel_state.get_tensor_model_parallel_rank() * getattr(parameter, "tensor_model_parallel", 0)
            torch.manual_seed(random.Random(f"{place} {shard}").getrandbits(32))
            parameter.data = 0.2 * torch.randn_like(parameter) + name.endswith("norm.weight")


def rank_file(folder, stages):
    stage = f"_{parallel_state.get_pipeline_model_parallel_rank():03}" if stages > 1 else ""
    return folder / f"mp_rank_{parallel_state.get_tensor_model_parallel_rank():02}{stage}" / "model_optim_rng.pt"


def save(models, args, folder):
    """With the other entries that Megatron-LM's training script puts around the model."""
    keys = ["model"] if len(models) == 1 else [f"model{chunk}" for chunk in range(len(models))]
    common = {"args": args, "checkpoint_version": 3.0, "iteration": 7}
    for kind in ("torch", "torch_dist"):
        (folder / kind / "iter_0000007").mkdir(parents=True, exist_ok=True)
        (folder / kind / "latest_checkpointed_iteration.txt").write_text("7")
    if parallel_state.get_data_parallel_rank() == 0:
        path = rank_file(folder / "torch/iter_0000007", args.pipeline_model_parallel_size)
        path.parent.mkdir()
        states = {key: model.state_dict_for_save_checkpoint() for key, model in zip(keys, models, strict=True)}
        rng = {"random": random.getstate(), "numpy": np.random.get_state(), "torch": torch.get_rng_state()}
        torch.save(common | states | {"rng_state": [rng]}, path)
    dist.barrier()
    sharded = {key: model.sharded_state_dict() for key, model in zip(keys, models, strict=True)}
    dist_checkpointing.save(common | sharded, str(folder / "torch_dist/iter_0000007"))


@torch.no_grad()
def run(models, args, inputs, output):
    ids, types = inputs["ids"], inputs["types"] if args.bert_binary_head else None
    group, stage = parallel_state.get_pipeline_model_parallel_group(), parallel_state.get_pipeline_model_parallel_rank()
    hidden = torch.zeros(ids.shape[1], len(ids), args.hidden_size)
    for model in models:
        for turn, rank in enumerate(dist.get_process_group_ranks(group)):
            if turn == stage:
                model.set_input_tensor(hidden)
                result = model(ids, torch.ones_like(ids), tokentype_ids=types)
                if not model.post_process:
                    hidden = result.clone()
                elif dist.get_rank() == RANKS - 1:
                    torch.save(result, output)
            dist.broadcast(hidden, rank, group)


def work(rank, folder):
    stay_on_the_cpu()
    filesystem_async._results_queue = multiprocessing.Manager().Queue()  # its own would import everything again
    dist.init_process_group("gloo", init_method=f"file://{folder}/rendezvous", rank=rank, world_size=RANKS)
    for name, task in json.loads((folder / "tasks.json").read_text()).items():
        if "load" in task:
            with torch.serialization.safe_globals([Namespace]):
                args = torch.load(next(Path(task["load"]).glob("*/model_optim_rng.pt")))["args"]
        else:
            args = Namespace(**task["args"], model_type=ModelType.encoder_or_decoder, params_dtype=torch.float32)
        stages, chunks = args.pipeline_model_parallel_size, task.get("chunks", 1)
        parallel_state.initialize_model_parallel(
            args.tensor_model_parallel_size, stages, chunks if chunks > 1 else None
        )
        models = build(args, chunks)
        if "load" in task:
            with torch.serialization.safe_globals([Namespace]):
                models[0].load_state_dict(torch.load(rank_file(Path(task["load"]), stages))["model"], strict=True)
        else:
            randomize(models)
            save(models, args, folder / name)
        run(models, args, torch.load(folder / "inputs.pt"), folder / f"{name}.outputs")
        dist.barrier()
        parallel_state.destroy_model_parallel()


if __name__ == "__main__":
    multiprocessing.set_start_method("fork")
    gc.freeze()  # so that the ranks go on sharing the imports' memory
    torch.multiprocessing.start_processes(work, (Path(sys.argv[1]),), RANKS, start_method="fork")
