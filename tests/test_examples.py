"""Every example, run as a user would and judged by what it prints."""

import os
import re
import runpy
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


@pytest.fixture
def finetune(run, tmp_path):
    pytest.importorskip("peft")
    return lambda *arguments: run("finetune.py", "--output", tmp_path, *arguments)


def test_finetune(finetune, tiny_granite, tmp_path):
    assert_the_loss_falls(output := finetune("--model", tiny_granite))
    assert f"with the adapter in {tmp_path}: The whale" in output and (tmp_path / "adapter_model.safetensors").exists()


@pytest.mark.slow
@pytest.mark.granite
def test_finetune_on_granite(finetune):
    assert_the_loss_falls(finetune("--steps", 4))


def torchrun(example, *arguments):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(ROOT)}
    if example == "finetune.py":  # Trainer would give each rank a GPU.
        environment["CUDA_VISIBLE_DEVICES"] = ""
    command = [*launcher, "--nproc-per-node=2", ROOT / "examples" / example, *map(str, arguments)]
    return subprocess.check_output(command, env=environment, text=True, timeout=300)


@pytest.mark.slow
@pytest.mark.skipif(not torch.distributed.is_available(), reason="needs torch.distributed")
def test_finetune_under_torchrun(tiny_granite, tmp_path):
    pytest.importorskip("peft")
    assert_the_loss_falls(torchrun("finetune.py", "--model", tiny_granite, "--output", tmp_path))


@pytest.mark.slow
@pytest.mark.skipif(not torch.distributed.is_available(), reason="needs torch.distributed")
def test_expert_parallel_under_torchrun():
    output = torchrun("expert_parallel.py")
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
        pytest.importorskip("peft")
    with pytest.raises(SystemExit):
        run(*arguments)
    assert message in capsys.readouterr().err
