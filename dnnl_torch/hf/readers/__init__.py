"""The quantized formats that others publish. A reader turns one weight's tensors into `Rows`, and knows no model."""

from __future__ import annotations

from collections.abc import Callable

from .compressed import compressed_tensors
from .floats import Mxfp4, block_fp8, modelopt
from .gptq import awq, gptq
from .reader import Reader, Settings, unreadable


def _refuse(settings: Settings) -> None:
    raise unreadable(str(settings["quant_method"]))


# By `quant_method`. A row gives a reader, or raises, or gives None to leave the checkpoint to transformers, as it is
# left when there is no row. Its tensors are accounted for in every case.
FORMATS: dict[str, Callable[[Settings], Reader | None]] = {
    "fp8": block_fp8,
    "mxfp4": lambda settings: Mxfp4(),
    "compressed-tensors": compressed_tensors,
    "gptq": gptq,
    "awq": awq,
    "modelopt": modelopt,
    "auto-round": _refuse,
}
