"""The speed and the memory of hf.load, for each published format and for quantizing while loading. It needs Linux."""

from __future__ import annotations

import gc
import multiprocessing
import os
import re
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import transformers

import dnnl_torch as dt
from dnnl_torch import hf
from dnnl_torch.hf.projections import projections_of
from dnnl_torch.layout.packed import tensors_of

from ..case import Case, Figures, Goal
from ..models import MODELS, Model
from . import _checkpoints

DEVICES = ("cpu",)
WIDE, NARROW = MODELS["Qwen3-30B"], Model("narrow", 128, 8, 256, 256)
TINY = NARROW._replace(experts=2, top_k=1)
WIDE_LAYERS, FEW_LAYERS, MANY_LAYERS = 4, 12, 48
QUANTIZING = "bf16, quantized to int4"
SPEED, HELD, PEAK, GROWTH = "MB/s of CPU time", "held / file", "peak, in float layers", "time a layer, many / few"
GOALS = [
    Goal("the most memory held, over the file's size", "", HELD, 1.3, 1.05, reduce=max, at_most=True),
    Goal("the highest peak above that, in float layers", "", PEAK, 2, 1, reduce=max, at_most=True),
    Goal("the slowest load of Qwen3-30B's layers, MB/s", "^wide", SPEED, 150, reduce=min),
    Goal("the slowest load of narrow layers, MB/s", "^narrow", SPEED, 150, reduce=min),
    Goal("time for a layer, of 48 over of 12", "^narrow", GROWTH, 1.25, 1, reduce=max, at_most=True),
]


class _Loaded(NamedTuple):
    """Memory is in bytes. Anonymous memory includes what the allocator has not given back."""

    wall_seconds: float
    cpu_seconds: float
    anonymous_before: int
    anonymous_after: int
    mapped: int  # Of the weights that are still views of the checkpoint.
    footprint: int


def _anonymous_bytes(process: int) -> int:
    return 1024 * int(re.findall(r"RssAnon:\s*(\d+)", Path(f"/proc/{process}/status").read_text())[0])


def _mapped_bytes(model: torch.nn.Module, folder: str) -> int:
    lines = [line for line in Path("/proc/self/maps").read_text().splitlines() if folder in line]
    spans = [range(*(int(end, 16) for end in line.split()[0].split("-"))) for line in lines]
    parts = [part for weights in model.parameters() for part in tensors_of(weights)]
    return sum(part.nbytes for part in parts if any(part.data_ptr() in span for span in spans))


def _load(source: Path, folder: str, quantizes: bool) -> _Loaded:
    """On one thread, since OpenMP's waiting threads would count as CPU time."""
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    options = {"quantization_config": hf.QuantizationConfig("int4", dense="int4")} if quantizes else {}
    before, wall, cpu = _anonymous_bytes(os.getpid()), time.perf_counter(), time.process_time()
    model = hf.load(source, **options)
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    assert all(isinstance(each.get(), dt.Packed) for each in projections_of(model)), "experts were dequantized"
    gc.collect()
    after = _anonymous_bytes(os.getpid())
    return _Loaded(wall, cpu, before, after, _mapped_bytes(model, folder), model.get_memory_footprint())


def _watched_load(source: Path, folder: str, quantizes: bool) -> tuple[_Loaded, int]:
    """In a new process, and with the most anonymous memory that it was seen to have."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "transformers.models.qwen3_moe.modeling_qwen3_moe"])
    with ProcessPoolExecutor(1, context) as pool:
        process, peak = pool.submit(os.getpid).result(), 0
        future = pool.submit(_load, source, folder, quantizes)
        while not future.done():
            peak = max(peak, _anonymous_bytes(process))
            time.sleep(0.002)
        return future.result(), peak


def _disk_seconds(files: list[Path]) -> float:
    """To read the files once they are out of the page cache. Afterwards they are in it."""
    seconds, chunk = 0.0, bytearray(1 << 24)
    for path in files:
        with path.open("rb", buffering=0) as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            start = time.perf_counter()
            while file.readinto(chunk):
                pass
            seconds += time.perf_counter() - start
    return seconds


def measure(format: str, model: Model, layers: int) -> dict[str, float]:
    quantizes = format == QUANTIZING
    with tempfile.TemporaryDirectory() as folder:
        source = (_checkpoints.FLOATS if quantizes else _checkpoints.PUBLISHED[format])(Path(folder), model, layers)
        files = list(Path(folder).iterdir())
        size, disk_seconds = sum(file.stat().st_size for file in files), _disk_seconds(files)
        loaded, peak = _watched_load(source, os.path.realpath(folder), quantizes)
    held = loaded.anonymous_after - loaded.anonymous_before + loaded.mapped
    float_layer = 2 * model.hidden * (3 * model.experts * model.intermediate + 4 * model.hidden)
    return {
        "file MB": size / 1e6,
        SPEED: size / 1e6 / loaded.cpu_seconds,
        "MB/s of wall time": size / 1e6 / loaded.wall_seconds,
        "the disk's MB/s": size / 1e6 / disk_seconds,
        HELD: held / (loaded.footprint if quantizes else size),  # A file of the quantized model has that size.
        PEAK: max(peak - loaded.anonymous_after, 0) / float_layer,
    }


def wide(format: str, tiny: bool) -> Figures:
    return {**measure(format, TINY if tiny else WIDE, 1 if tiny else WIDE_LAYERS)}


def narrow(format: str, tiny: bool) -> Figures:
    """Small matrices in many layers show whatever grows with the number of tensors."""
    model, counts = (TINY, (1, 2)) if tiny else (NARROW, (FEW_LAYERS, MANY_LAYERS))
    few, many = (measure(format, model, layers) for layers in counts)
    return {**many, GROWTH: few[SPEED] / many[SPEED]}


def cases(device: torch.device, tiny: bool) -> Iterator[Case]:
    for group, build in (("wide layers", wide), ("narrow layers", narrow)):
        for format in (*_checkpoints.PUBLISHED, QUANTIZING):
            yield Case(format, partial(build, format, tiny), group, warm_up=False)
