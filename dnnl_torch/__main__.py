"""`python -m dnnl_torch`: versions, devices, and the implementations that can run here."""

from __future__ import annotations

import argparse
import importlib.metadata
import platform

import torch

from . import __version__
from .backends.cpu import isa
from .backends.gpu import device as gpu
from .core.dispatch import PRIMITIVES


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _versions() -> dict[str, str]:
    own = {"dnnl_torch": __version__, "python": platform.python_version(), "torch": torch.__version__}
    return own | {package: _version(package) for package in ("triton", "transformers")}


def _gpus() -> list[torch.device]:
    return [torch.device("cuda", index) for index in range(torch.cuda.device_count())]


def _devices() -> dict[str, str]:
    cpu = f"{platform.machine()}, {torch.get_num_threads()} threads; {' '.join(sorted(isa.FEATURES))}"
    return {"cpu": cpu.rstrip("; ")} | {str(device): torch.cuda.get_device_name(device) for device in _gpus()}


def _obstacles() -> dict[str, str]:
    """Why each family cannot run here, or "" if it can."""
    reasons = ["; ".join(gpu.objections(device)) for device in _gpus()] or ["PyTorch sees no GPU"]
    triton = reasons[0] if all(reasons) else ""
    return {"triton": triton, **{family: isa.why_not(family) for family in isa.FAMILIES}, "aten": "", "ref": ""}


def report() -> str:
    obstacles = _obstacles()
    usable: dict[str, dict[str, None]] = {}
    for primitive in PRIMITIVES:
        names = (impl.name for impl in primitive.implementations)
        usable.setdefault(primitive.kind, {}).update(
            {name: None for name in names if not obstacles[name.split(":")[0]]}
        )
    sections = {
        "Versions": _versions(),
        "Devices": _devices(),
        "Families": {family: f"no: {why}" if why else "usable" for family, why in obstacles.items()},
        "Usable implementations, best first": {kind: ", ".join(names) for kind, names in usable.items()},
    }
    width = max(len(name) for rows in sections.values() for name in rows)
    return "\n\n".join(
        "\n".join((title, *(f"  {name:{width}}  {text}" for name, text in rows.items())))
        for title, rows in sections.items()
    )


if __name__ == "__main__":
    argparse.ArgumentParser(prog="python -m dnnl_torch", description=__doc__).parse_args()
    print(report())
