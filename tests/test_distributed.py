"""Several processes on loopback, against one. Each function before a test is what its ranks run."""

import copy
import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import dnnl_torch as dt

if not dist.is_available():
    pytest.skip("this build of PyTorch lacks torch.distributed", allow_module_level=True)

from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import parallelize_module

from tests.ranks import G, H, K, assert_close, full, logs_of, run, whole_and_sharded

TRAFFIC = {  # The tokens of rank r, and the ids to choose from
    "uneven": (lambda r: 3 + 5 * r, range(G)),
    "a rank brings no tokens": (lambda r: 6 * r, range(G)),
    "only one rank gets tokens": (lambda r: 7, [0]),
    "slots with no expert": (lambda r: 9, [-1, 1, G - 1, G]),
    "no tokens at all": (lambda r: 0, range(G)),
}


def experts_match(mesh):
    assert_matches(mesh, *(layer.experts for layer in whole_and_sharded(mesh, bias=True)))


def assert_matches(mesh, whole, sharded):
    assert all(len(p.to_local()) == G // mesh.size() for p in sharded.parameters())
    for tokens, choices in TRAFFIC.values():
        counts = [tokens(rank) for rank in range(mesh.size())]
        ids = torch.tensor(choices)[torch.randint(len(choices), (sum(counts), K))].to(mesh.device_type)
        hidden, grad, weights = (torch.randn(len(ids), n).to(ids.device).requires_grad_() for n in (H, H, K))
        # Not every module takes "no expert", or no tokens, so the whole one gets weights of zero and one more token.
        used = (ids >= 0) & (ids < G)
        valid = ids.where(used, (ids.where(used, 0).amax(1, keepdim=True) + 1) % G)
        padded = (torch.cat((x, x.new_ones(1, x.shape[1]))) for x in (hidden, valid, weights * used))
        expected = whole(*padded)[:-1]
        gradients = torch.autograd.grad(expected, (hidden, weights, *whole.parameters()), grad)

        def mine(tensor, counts=counts):
            return tensor.detach().split(counts)[mesh.get_rank()]

        # A rank with no tokens has no reason to ask for their gradients, and must still take part.
        leaves = [mine(tensor).requires_grad_(len(mine(ids)) > 0) for tensor in (hidden, weights)]
        actual = sharded(leaves[0], mine(ids), leaves[1])
        sharded.zero_grad()
        actual.backward(mine(grad))
        assert_close(actual, mine(expected))
        if len(actual):
            assert_close([leaf.grad for leaf in leaves], [mine(tensor) for tensor in gradients[:2]])
        assert_close([full(p.grad) for p in sharded.parameters()], gradients[2:])


class Gathering(torch.nn.Module):
    """Indexes its weights by id, so it takes no other id. It has a tied parameter, and state that all experts share."""

    def __init__(self):
        super().__init__()
        self.up = self.down = torch.nn.Parameter(torch.randn(G, 16, H) * 0.2)
        self.scale = torch.nn.Parameter(torch.rand(G))
        self.register_buffer("smoothing", torch.rand(H))
        self.register_buffer("calls", torch.tensor(0))

    def rows(self, hidden, ids):
        inner = torch.einsum("th,tkih->tki", hidden * self.smoothing, self.up[ids]).tanh()
        return torch.einsum("tki,tkih->tkh", inner, self.down[ids]) * self.scale[ids, None]

    def forward(self, hidden, ids, weights):
        self.calls += 1
        return (self.rows(hidden, ids) * weights.view(-1, K, 1)).sum(1)


class Scattering(Gathering):
    """Runs every expert. A token that named an expert twice would lose one of the routing weights."""

    def forward(self, hidden, ids, weights):
        every = torch.arange(len(self.up)).expand(len(ids), -1)
        return (self.rows(hidden, every) * weights.new_zeros(every.shape).scatter(1, ids, weights)[..., None]).sum(1)


class Normalizing(Gathering):
    """Needs all of a token's routing weights, and skips the ids that it does not have."""

    def forward(self, hidden, ids, weights):
        weights = weights.softmax(1) * (ids < len(self.up))
        return (self.rows(hidden, ids.clamp(max=len(self.up) - 1)) * weights[..., None]).sum(1)


class Residual(Normalizing):
    def forward(self, hidden, ids, weights):
        return hidden + super().forward(hidden, ids, weights)


class ScaledById(Normalizing):
    def forward(self, hidden, ids, weights):
        return super().forward(hidden, ids, weights + ids)


def sharded_copy(mesh, experts):
    return parallelize_module(copy.deepcopy(experts), mesh, dt.distributed.ExpertParallel())


def other_modules_match(mesh):
    whole = Gathering()
    assert_matches(mesh, whole, sharded := sharded_copy(mesh, whole))
    assert sharded.up is sharded.down and sharded.calls == len(TRAFFIC) and sharded.training

    hidden, ids, weights = torch.randn(9, H), torch.rand(9, G).topk(K).indices, torch.rand(9, K)
    for kind in (Scattering, Normalizing):
        whole = kind()
        sharded = sharded_copy(mesh, whole)
        sharded.scale.detach().zero_()  # As some weights start, and then any way to shard gives the right result.
        assert not sharded(hidden, ids, weights).any()
        sharded.scale.detach().to_local().copy_(whole.scale.detach().chunk(mesh.size())[mesh.get_rank()])
        assert_close(sharded(hidden, ids, weights), whole(hidden, ids, weights))
    for kind in (Residual, ScaledById):
        with pytest.raises(dt.InvalidArguments, match=f"shards of {kind.__name__} do not add up"):
            sharded_copy(mesh, kind())(hidden, ids, weights)

    child = torch.nn.Module()
    child.register_buffer("scales", torch.ones(G, 1), persistent=False)
    activations = torch.nn.ModuleList(torch.nn.ReLU() for _ in range(G))
    for state in (torch.nn.Buffer(torch.ones(G)), torch.ones(H, G + 1), [1.0] * G, child, activations):
        experts = Gathering()
        experts.extra = state
        with pytest.raises(dt.InvalidArguments, match=r"extra\S* has shape .* is no parameter"):
            parallelize_module(experts, mesh, dt.distributed.ExpertParallel())
        assert not isinstance(experts.up, DTensor)


@pytest.mark.parametrize("ranks", [2, 4])
def test_any_other_module_matches_one_process_or_is_refused(ranks):
    run(other_modules_match, ranks)


def each_implementation_matches(mesh):
    from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
    from transformers.models.mixtral.modeling_mixtral import MixtralExperts

    from tests.tiny_models import tiny_config, transformers

    names = {"auto", "batched_mm", "grouped_mm", "dnnl"} & set(transformers.integrations.moe.ALL_EXPERTS_FUNCTIONS)
    for family, kind in (("mixtral", MixtralExperts), ("gpt_oss", GptOssExperts)):
        whole = kind(tiny_config(family, experts_implementation="eager"))
        for parameter in whole.parameters():
            torch.nn.init.normal_(parameter, std=0.1)
        sharded = sharded_copy(mesh, whole)
        for name in ("eager", *sorted(names)):  # `generate` too switches it after the experts have been sharded.
            sharded.config._experts_implementation = name
            assert_matches(mesh, whole, sharded)


def test_each_of_transformers_implementations_matches_one_process():
    pytest.importorskip("transformers")
    run(each_implementation_matches, 2)


def a_copy_has_its_own_experts(mesh):
    whole, sharded = (layer.experts for layer in whole_and_sharded(mesh))
    hidden, ids, weights = torch.randn(5, H), torch.randint(G, (5, K)), torch.rand(5, K)
    duplicate = copy.deepcopy(sharded)
    sharded.down_proj.detach().zero_()
    assert_close(duplicate(hidden, expert_ids=ids, expert_weights=weights), whole(hidden, ids, weights))


def test_a_copy_has_its_own_experts():
    run(a_copy_has_its_own_experts, 2)


@pytest.mark.parametrize("ranks", [2, 4])
def test_expert_parallel_matches_one_process(ranks):
    run(experts_match, ranks)


@pytest.mark.skipif(not torch.cuda.is_available() or not dist.is_nccl_available(), reason="needs a GPU and NCCL")
def test_expert_parallel_on_nccl_cuda():
    run(experts_match, 1, device="cuda")


def sends_a_token_once(mesh):
    experts = whole_and_sharded(mesh, dtype=torch.bfloat16)[1].experts
    sent, all_to_all = [], dist.all_to_all_single
    dist.all_to_all_single = lambda out, rows, *rest, **more: sent.append(rows) or all_to_all(out, rows, *rest, **more)
    with torch.no_grad():
        ids = torch.tensor([[0, 1], [3, 2], [1, 2]])  # One rank, the other, and both.
        result = experts(torch.randn(3, H, dtype=torch.bfloat16), ids, torch.rand(3, K))
    assert result.dtype == torch.bfloat16
    assert sum(rows.nbytes for rows in sent[1:]) == 4 * (2 * H * 2 + K * (4 + 4))


def test_a_token_goes_once_to_a_rank():
    run(sends_a_token_once, 2)


def refuses(mesh):
    odd = mesh.get_rank() == 1
    with pytest.raises(dt.InvalidArguments, match="there are 5 experts; expected a multiple of 2 ranks"):
        whole_and_sharded(mesh, experts=5)
    with pytest.raises(dt.InvalidArguments, match="rank by rank"):
        whole_and_sharded(mesh, experts=8 if odd else 4)
    with pytest.raises(dt.InvalidArguments, match="Linear has no weights stacked by expert"):
        parallelize_module(torch.nn.Linear(4, 4), mesh, dt.distributed.ExpertParallel())
    layer = dt.nn.MoE(H, 32, G, K)
    layer.experts.norm = torch.nn.RMSNorm(H)
    with pytest.raises(dt.InvalidArguments, match=r"norm\.weight belongs to a submodule"):
        parallelize_module(layer, mesh, dt.distributed.ExpertParallel())

    torch.manual_seed(0)
    whole, sharded = (layer.experts for layer in whole_and_sharded(mesh))
    good = hidden, ids, weights = torch.randn(3, H), torch.randint(G, (3, K)), torch.rand(3, K)
    bad_on_one_rank = {
        r"the hidden size is \[32, 16\]": (hidden[:, :16], ids, weights),
        r"top_k is \[2, 1\]": (hidden, ids[:, :1], weights[:, :1]),
        r"hidden's dtype is \[torch.float32, torch.float16\]": (hidden.half(), ids, weights),
        r"expert_ids\[0, 0\] is 9" if odd else "rank 1 was given bad": (hidden, torch.full_like(ids, 9), weights),
        r"shapes \[2, 32\], \[3, 2\]" if odd else "rank 1 was given": (hidden[:2], ids, weights),
    }
    for message, bad in bad_on_one_rank.items():
        with pytest.raises(dt.InvalidArguments, match=message):
            sharded(*(bad if odd else good))
    with pytest.raises(dt.InvalidArguments, match=r"is \[False, True\]"), torch.set_grad_enabled(odd):
        sharded(*good)
    autocast = torch.autocast("cpu", torch.float16 if odd else torch.bfloat16)
    with pytest.raises(dt.InvalidArguments, match=r"is \[torch.bfloat16, torch.float16\]"), autocast:
        sharded(*good)
    assert_close(sharded(*good), whole(*good))


def test_every_rank_raises_and_the_group_stays_usable():
    run(refuses, 2)


def one_dies(mesh, before):
    _, layer = whole_and_sharded(mesh)
    result = layer(torch.randn(3, H))
    dist.barrier()
    if mesh.get_rank() == 1:
        os._exit(0)
    result.sum().backward() if before == "backward" else layer(torch.randn(3, H))


@pytest.mark.parametrize("before", ["forward", "backward"])
def test_a_dead_rank_is_an_error(before):
    survivor, _ = logs_of(one_dies, 2, before)
    assert all(word in survivor for word in ("all_to_all_single", "Error", f"in {before}"))


def one_never_calls(mesh):
    dist.barrier()
    impatient = DeviceMesh.from_group(dist.new_group(timeout=timedelta(seconds=5)), "cpu")
    _, layer = whole_and_sharded(impatient)
    if mesh.get_rank() == 0:
        with pytest.raises(RuntimeError, match="Timed out"):
            layer(torch.randn(3, H))


@pytest.mark.slow
def test_a_silent_rank_is_an_error_after_the_groups_timeout():
    run(one_never_calls, 2)


def transformers_matches(mesh, folder):
    from tests.tiny_models import experts_of, some_tokens, transformers

    def load(**options):
        return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)

    eager, tokens = load(experts_implementation="eager"), some_tokens()
    expected = eager(tokens, labels=tokens)
    expected.loss.backward()

    plan = transformers.distributed.DistributedConfig(tp_size=mesh.size(), enable_expert_parallel=True)
    theirs = load(experts_implementation="dnnl", distributed_config=plan)
    ours = load(experts_implementation="dnnl")
    parallelize_module(ours, mesh, {"model.layers.*.mlp": dt.distributed.ExpertParallel()})
    for model, copies in ((theirs, 1), (ours, mesh.size())):  # Our ranks each bring the tokens, and theirs share them.
        actual = model(tokens, labels=tokens)
        actual.loss.backward()
        assert_close(actual.logits, expected.logits)
        for shard, experts in zip(experts_of(model), experts_of(eager), strict=True):
            assert len(shard.down_proj.to_local()) == G // mesh.size()
            assert_close(full(shard.down_proj.grad) / copies, experts.down_proj.grad)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_transformers_models_with_their_plan_and_with_ours(family, tmp_path):
    pytest.importorskip("accelerate")
    from tests.tiny_models import tiny_pair

    tiny_pair(family)[1].save_pretrained(tmp_path)
    run(transformers_matches, 2, tmp_path)
