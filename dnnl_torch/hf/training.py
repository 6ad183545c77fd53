"""Importing this puts in place the patches by which other libraries train a model that asked for us."""

import contextlib

import torch

if torch.distributed.is_available():
    from ..distributed.internals import let_data_parallelism_hold_packed

    let_data_parallelism_hold_packed()

# PEFT has no hook that reaches the layers which a trainer or `from_pretrained` builds.
with contextlib.suppress(ImportError):  # It is not installed, or is too old for this transformers.
    from . import peft_internals

    peft_internals.patch()
