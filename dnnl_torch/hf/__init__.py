"""Importing this lets transformers' models take `experts_implementation="dnnl"`."""

try:
    from transformers.integrations.moe import ExpertsInterface
except ImportError as error:
    raise ImportError(
        f"dnnl_torch.hf needs transformers 5.17 or later: pip install 'dnnl_torch[hf]' ({error})"
    ) from error

from . import training  # noqa: F401
from .experts import experts_forward
from .foreign import choose_quantizer
from .internals import patch_from_pretrained
from .loading import fill, load
from .model_internals import patch_memory_footprint
from .models import quantize
from .optimize import optimize
from .quantizer import METHOD
from .quantizing import QuantizationConfig
from .saving import save

ExpertsInterface.register(METHOD, experts_forward)
patch_from_pretrained(METHOD, choose_quantizer, fill)
patch_memory_footprint()

__all__ = ["QuantizationConfig", "load", "optimize", "quantize", "save"]
