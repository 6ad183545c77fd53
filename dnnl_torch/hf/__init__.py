"""Importing this lets transformers' models take `experts_implementation="dnnl"`."""

try:
    from transformers import modeling_utils
    from transformers.integrations.moe import ExpertsInterface
except ImportError as error:
    raise ImportError(
        f"dnnl_torch.hf needs transformers 5.17 or later: pip install 'dnnl_torch[hf]' ({error})"
    ) from error

from .experts import experts_forward
from .foreign import preferring_ours
from .models import load, quantize, save

ExpertsInterface.register("dnnl", experts_forward)
modeling_utils.get_hf_quantizer = preferring_ours(modeling_utils.get_hf_quantizer)

__all__ = ["load", "quantize", "save"]
