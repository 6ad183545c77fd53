"""What works, and what is said, when an optional part is missing. Each case is a new process."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from dnnl_torch import __main__ as installation
from dnnl_torch.backends.cpu.isa import usable_families

ROOT = Path(__file__).parents[1]
TRAINS = """
import torch, dnnl_torch as dt
layer, x = dt.nn.MoE(32, 32, 4, 2, shared_intermediate=8), torch.randn(5, 32)
layer(x).sum().backward()
assert layer.experts.down_proj.grad.any()
"""


def output_without(modules, code):
    hide = f"import sys; sys.modules.update(dict.fromkeys({modules!r}))\n"
    return subprocess.check_output([sys.executable, "-c", hide + code], cwd=ROOT, text=True, timeout=600)


def test_the_report_explains_every_family():
    text = installation.report()
    assert re.findall(r"^  (\w+) +usable$", text, re.MULTILINE)[-2:] == ["aten", "ref"]
    for family in ("rvv", "avx512", "avx2", "portable"):
        assert re.search(rf"  {family} +{'usable' if family in usable_families() else 'no: .+'}\n", text)
        assert (f"{family}:" in text.partition("best first")[2]) == (family in usable_families())


@pytest.mark.slow
def test_the_cpu_imports_neither_triton_nor_transformers():
    assert output_without([], f"{TRAINS}print({{'triton', 'transformers'}} & set(sys.modules))") == "set()\n"


@pytest.mark.slow
def test_without_triton_and_transformers():
    code = """
import os
os.environ["TRITON_INTERPRET"] = "1"
for attempt in (lambda: __import__("dnnl_torch.hf"), lambda: dt.eltwise(x, "relu")):
    try:
        with dt.using("triton"):
            attempt()
    except (ImportError, dt.Unimplemented) as error:
        print(error)
"""
    output = output_without(["triton", "transformers"], TRAINS + code)
    assert "dnnl_torch.hf needs transformers 5.17" in output and "Triton is not installed" in output


@pytest.mark.slow
def test_without_the_extension():
    output = output_without(["dnnl_torch._C"], f"{TRAINS}from dnnl_torch.__main__ import report; print(report())")
    assert re.search(r"portable +no: the C\+\+ extension did not load .* `pip install -e \.`", output)
