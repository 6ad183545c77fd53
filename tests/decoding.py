"""Tiny optimized models beside stock ones, and CUDA graphs for a machine that has no GPU."""

import contextlib
import copy
import ctypes
from dataclasses import dataclass

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.tiny_models import VOCABULARY, tiny_pair

from dnnl_torch import hf  # isort: skip
from dnnl_torch.hf.decode import graphs, segments, slots  # isort: skip
from dnnl_torch.hf.decode.calls import CACHE  # isort: skip

GROUPED = {"num_attention_heads": 4, "num_key_value_heads": 2, "hidden_size": 64}
SETTINGS = {
    "qwen3_moe": GROUPED | {"norm_topk_prob": True},
    "qwen2_moe": GROUPED | {"mlp_only_layers": [0]},
    "mixtral": GROUPED,
    "olmoe": GROUPED | {"clip_qkv": 1.5},
    "granitemoe": GROUPED
    | {"embedding_multiplier": 3.0, "residual_multiplier": 0.3, "logits_scaling": 2.0, "attention_multiplier": 0.1},
    "glm4_moe": GROUPED
    | {"n_routed_experts": 8, "n_group": 2, "routed_scaling_factor": 2.5, "use_qk_norm": True, "attention_bias": True},
    "gpt_oss": GROUPED | {"sliding_window": 5},
}

# A hybrid model cannot generate unless one of its layers attends.
HYBRIDS = {
    **{
        name: {"layer_types": ["linear_attention", "full_attention"]}
        for name in ("bailing_hybrid", "granitemoehybrid", "kimi_linear", "qwen3_5_moe", "qwen3_next", "qwen4_moe")
    },
    "qwen4_exp": {
        "layer_types": ["linear_attention", "full_attention"],
        **{"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16},
        **{"indexer_budget": 8, "indexer_compress_ratio": 2},
    },
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
}


def optimized_pair(family, device, **settings):
    """One model twice: optimized, and stock. No norm's weight is one, and no bias zero."""
    _, stock = tiny_pair(family, **(SETTINGS | HYBRIDS).get(family, {}) | settings)
    with torch.no_grad():
        for name, tensor in stock.state_dict().items():
            if tensor.ndim == 1 and tensor.is_floating_point():
                tensor.normal_(1.0 if "norm" in name else 0.0, 0.2)
    stock.generation_config.eos_token_id = None
    return hf.optimize(copy.deepcopy(stock).to(device)), stock.to(device)


def prompt(device, batch=2, length=7, padded=False):
    tokens = torch.randint(3, VOCABULARY, (batch, length), device=device)
    mask = torch.ones_like(tokens)
    if padded:
        tokens[0, :3] = mask[0, :3] = 0
    return {"input_ids": tokens, "attention_mask": mask}


def generate(model, inputs, count=6, **options):
    torch.manual_seed(1)
    return model.generate(**inputs, max_new_tokens=count, return_dict_in_generate=True, output_logits=True, **options)


def cache_of(output):
    return output[CACHE]


def tensors_of(cache):
    return [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=2e-3, atol=2e-3)


def assert_generates_alike(ours, stock, inputs, count=6, **options):
    actual, expected = (generate(model, inputs, count, **options) for model in (ours, stock))
    assert torch.equal(actual.sequences, expected.sequences)
    assert_close(actual.logits, expected.logits)
    return actual, expected


class _Recording(TorchDispatchMode):
    """Like a graph it keeps operators, numbers and addresses: no Python runs again, and no input is kept alive."""

    def __init__(self):
        super().__init__()
        self.operators, self.own, self.overwritten = [], set(), []

    def by_address(self, tensor):
        storage = tensor.untyped_storage()
        if storage.data_ptr() in self.own or not tensor.numel():
            return tensor
        memory = (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())
        flat = torch.frombuffer(memory, dtype=tensor.dtype)
        return flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert torch.Tag.data_dependent_output not in func.tags, f"the host reads a value with {func}"
        given = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        if func._schema.is_mutable:
            self.overwritten += [(each, each.clone()) for each in given if each.is_contiguous() or each is given[0]]
        result = func(*args, **kwargs or {})
        if func is torch.ops.aten.lift_fresh.default:  # A constant that was made on the host.
            self.own.add(_address(result))
        if func.is_view and (
            type(given[0]) is not torch.Tensor or _address(tree_leaves(result)[0]) == _address(given[0])
        ):
            return result
        new = {_address(leaf) for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)}
        self.own |= new - set(map(_address, given))
        self.operators.append((func, *tree_map_only(torch.Tensor, self.by_address, (args, kwargs or {}, result))))
        return result

    def replay(self):
        for func, args, kwargs, recorded in self.operators:
            for old, new in zip(tree_leaves(recorded), tree_leaves(func(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor) and _address(old) != _address(new):
                    old.copy_(new)


def _address(tensor):
    return tensor.untyped_storage().data_ptr()


def _record(step, device):
    overwritten = []

    @contextlib.contextmanager
    def recording():
        with _Recording() as mode:
            yield mode.replay
        overwritten.extend(mode.overwritten)

    replay, result = segments.record(step, device, recording)
    while overwritten:  # A capture computes nothing.
        torch.Tensor.copy_(*overwritten.pop())
    result.fill_(torch.nan)
    return graphs.Graph(replay, result, 0)


@dataclass
class Counts:
    steps: int = 0  # On a slot, rather than by the model's own path.
    captures: int = 0
    replays: int = 0


def count_steps(monkeypatch):
    counts, commit = Counts(), slots.Slot.commit

    def counting(slot, call):
        counts.steps += 1
        commit(slot, call)

    monkeypatch.setattr(slots.Slot, "commit", counting)
    return counts


@pytest.fixture
def counts(monkeypatch, device):
    """Runs the test with graphs, which on a CPU are recordings, and counts what happens."""
    counts, capture = count_steps(monkeypatch), graphs.capture if device.type == "cuda" else _record

    def counting(step, device):
        graph = capture(step, device)
        counts.captures += 1

        def replay():
            counts.replays += 1
            graph.replay()

        return graph._replace(replay=replay)

    monkeypatch.setattr(graphs, "has_graphs", lambda device: True)
    monkeypatch.setattr(graphs, "capture", counting)
    return counts
