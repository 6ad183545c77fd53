"""Every example, run as a user would and judged by what it prints."""

import os
import re
import runpy
import shutil
import string
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.targets import DEVICES

ROOT = Path(__file__).parents[1]


@pytest.fixture(params=DEVICES[-1:])  # The examples choose the best device, and this names it.
def run(monkeypatch, capsys):
    def run(example, *arguments):
        monkeypatch.setattr(sys, "argv", [example, *map(str, arguments)])
        runpy.run_path(str(ROOT / "examples" / example), run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.fixture(scope="module")
def tiny_granite(tmp_path_factory):
    from tests.tiny_models import tiny_pair, transformers

    characters = {character: code for code, character in enumerate(f"Ġ{string.printable}")}
    folder, tokenizer = tmp_path_factory.mktemp("model"), transformers.GPT2Tokenizer(characters, merges=[])
    tiny_pair("granitemoe", vocab_size=len(tokenizer), initializer_range=0.1)[1].save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def figures(pattern, output):
    return torch.tensor([[float(figure) for figure in match] for match in re.findall(pattern, output)])


def test_moe(run):
    output = run("moe.py", "--shape", "Granite", "--tokens", 1, 3)
    assert len(re.findall(r"tokens on (?!ref)\S+: matches PyTorch, .* times as fast", output)) == 2


@pytest.mark.parametrize("steps", [8, pytest.param(150, marks=pytest.mark.slow)])
def test_train_follows_plain_pytorch(run, steps):
    ours, plain = figures(r"\d+ +([\d.]+) +([\d.]+) +after", run("train.py", "--steps", steps)).T
    assert ours[-1] < 0.7 * ours[0]
    torch.testing.assert_close(ours[:2], plain[:2], rtol=2e-3, atol=0)
    torch.testing.assert_close(ours, plain, rtol=0.02, atol=0)  # Rounding flips a route at last, and the runs drift.


@pytest.mark.parametrize("options", [[], ["--quantize", "INT4", "--dense", "int8", "--override"]], ids=" ".join)
def test_generate(run, tiny_granite, options):
    output = run("generate.py", "Call me", "--model", tiny_granite, "--tokens", 3, *options)
    labels = re.findall(r"^(.*): [\d.]+ tokens/s for the prompt of 7, [\d.]+ tokens/s generating", output, re.MULTILINE)
    assert labels == ["transformers", "dnnl_torch, int4" if options else "dnnl_torch, bfloat16"]


def assert_the_loss_falls(output):
    ((before, after),) = figures(r"([\d.]+) before, ([\d.]+) after", output)
    assert after < before - 0.02


def test_finetune(run, tiny_granite):
    assert_the_loss_falls(run("finetune.py", "--model", tiny_granite))


@pytest.mark.parametrize("family", ["gpt_oss", "deepseek_v4"])
def test_finetune_refuses_experts_that_it_would_change(run, tiny_granite, family, tmp_path, capsys):
    from tests.tiny_models import tiny_pair

    shutil.copytree(tiny_granite, tmp_path, dirs_exist_ok=True)
    tiny_pair(family)[1].save_pretrained(tmp_path)
    with pytest.raises(SystemExit):
        run("finetune.py", "--model", tmp_path)
    assert "expected one with SwiGLU experts" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.granite
def test_finetune_on_granite(run):
    pytest.importorskip("transformers")
    assert_the_loss_falls(run("finetune.py", "--steps", 4))


@pytest.mark.slow
@pytest.mark.skipif(not torch.distributed.is_available(), reason="needs torch.distributed")
def test_expert_parallel_under_torchrun():
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(ROOT)}
    command = [*launcher, "--nproc-per-node=2", ROOT / "examples" / "expert_parallel.py"]
    output = subprocess.check_output(command, env=environment, text=True, timeout=300)
    sharded, whole = figures(r"loss ([\d.]+) on 2 ranks, ([\d.]+) on one", output).T
    assert sharded[-1] < sharded[0] / 2
    torch.testing.assert_close(sharded, whole, rtol=0.01, atol=0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["moe.py", "--tokens", 0], "--tokens has 0"),
        (["moe.py", "--shape", "gpt"], "invalid choice"),
        (["train.py", "--text", ROOT], "expected a file"),
        (["train.py", "--steps", 0], "--steps is 0"),
        (["finetune.py", "--text", ROOT / "tests/data/checkpoint_v1/model.safetensors"], "expected a file in UTF-8"),
    ],
)
def test_refused(run, arguments, message, capsys):
    if arguments[0] == "finetune.py":
        pytest.importorskip("transformers")
    with pytest.raises(SystemExit):
        run(*arguments)
    assert message in capsys.readouterr().err
