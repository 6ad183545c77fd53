"""PyTorch's OpInfo database, which takes seconds to import."""

import functools
import math

import pytest
import torch


@functools.cache
def database():
    pytest.importorskip("expecttest")
    from torch.testing._internal.common_methods_invocations import op_db

    return {op.full_name: op for op in op_db}


def arguments(sample):
    return (sample.input, *sample.args)


def reference_inputs(name, device, dtype, largest=math.inf):
    """Those of at most `largest` elements. They include the sample inputs."""
    samples = database()[name].reference_inputs(device, dtype)
    return [each for each in samples if all(t.numel() <= largest for t in arguments(each) if torch.is_tensor(t))]
