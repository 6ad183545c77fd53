"""Importing this lets transformers' models take `experts_implementation="dnnl"`."""

try:
    from transformers.integrations.moe import ExpertsInterface
except ImportError as error:
    raise ImportError(f"dnnl_torch.hf needs transformers 5.17 or later ({error})") from error

from .experts import experts_forward

ExpertsInterface.register("dnnl", experts_forward)

__all__: list[str] = []
