"""The slow imports, which the fork server of tests/jobs.py does once for all the processes that it starts."""

import gc

import deepspeed.module_inject.auto_ep_layer
import deepspeed.runtime.zero.muon.muon_optimizer  # noqa: F401
import sklearn.metrics  # noqa: F401
import torch.utils.tensorboard  # noqa: F401
import transformers.models.bert.modeling_bert  # noqa: F401

import megabpdec.cli
import megabpdec.engine.deepspeed_backend
import megabpdec.scoring.launcher
import megabpdec.training.trainer  # noqa: F401

gc.freeze()  # or each child's garbage collector would walk these modules, and so copy their pages
