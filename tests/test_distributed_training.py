"""PyTorch's tools for training on several processes, against one. A function before a test is what its ranks run."""

import copy

import pytest
import torch
import torch.distributed as dist

import dnnl_torch as dt

if not dist.is_available():
    pytest.skip("this build of PyTorch lacks torch.distributed", allow_module_level=True)

from torch.distributed import checkpoint
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.experimental import implicit_replication
from torch.distributed.tensor.parallel import parallelize_module

from dnnl_torch.formats.schemes import SCHEMES
from tests.ranks import G, H, K, assert_close, full, run, whole_and_sharded

needs_fsdp2 = pytest.mark.skipif(torch.__version__ < "2.7", reason="torch 2.6 has no FSDP2 on the CPU")


def wrapped_matches(mesh, wrapper):
    whole = dt.nn.MoE(H, 32, G, K, shared_intermediate=16)
    layer, x = copy.deepcopy(whole), torch.randn(mesh.size(), 6, H)
    if wrapper == "expert parallel and FSDP2":
        parallelize_module(layer, mesh, {"experts": dt.distributed.ExpertParallel()})
        fully_shard(layer, mesh=mesh, ignored_params=set(layer.experts.parameters()))
        for parameter in layer.experts.parameters():
            parameter.register_hook(lambda grad: grad / mesh.size())
    else:
        layer = (
            fully_shard(layer, mesh=mesh) if wrapper == "FSDP2" else torch.nn.parallel.DistributedDataParallel(layer)
        )
    for _ in range(2):
        for model, inputs in ((whole, x), (layer, x[mesh.get_rank()])):
            model.zero_grad()
            (model(inputs).square().mean() * 100).backward()
            torch.optim.SGD(model.parameters(), lr=0.1).step()
        assert_close([full(p.grad) for p in layer.parameters()], [p.grad for p in whole.parameters()])


@pytest.mark.parametrize("wrapper", ["DDP", "FSDP2", "expert parallel and FSDP2"])
def test_data_parallel_matches_one_process(wrapper):
    if "FSDP2" in wrapper and torch.__version__ < "2.7":
        pytest.skip("torch 2.6 has no FSDP2 on the CPU")
    run(wrapped_matches, 2, wrapper)


def saves(mesh, folder):
    checkpoint.save(whole_and_sharded(mesh)[1].state_dict(), checkpoint_id=folder)


def loads(mesh, folder):
    saved, _ = whole_and_sharded(mesh)
    _, loaded = whole_and_sharded(mesh)
    checkpoint.load(loaded.state_dict(), checkpoint_id=folder)
    x = torch.randn(5, H)
    assert_close(loaded(x), saved(x))


def test_a_checkpoint_loads_on_another_number_of_ranks(tmp_path):
    run(saves, 2, tmp_path)
    run(loads, 4, tmp_path)
    run(loads, 1, tmp_path)


def reduce_ordinary_gradients(module):
    for parameter in module.parameters():
        if parameter.requires_grad and not isinstance(parameter, DTensor):
            dist.all_reduce(parameter.grad)


def clips_scales_and_steps(mesh):
    for options in ({}, {"foreach": True}, {"fused": True}):
        layers, x = whole_and_sharded(mesh, shared_intermediate=16), torch.randn(mesh.size(), 6, H)
        with implicit_replication():  # Leaving it turns it off.
            pass
        outcomes = []
        for layer, inputs in zip(layers, (x, x[mesh.get_rank()]), strict=True):
            optimizer, scaler = torch.optim.AdamW(layer.parameters(), **options), torch.GradScaler("cpu", 64.0)
            norms = []
            for overflows in (False, True, False):
                optimizer.zero_grad()
                scaler.scale(layer(inputs).square().sum()).backward()
                gradient = layer.experts.down_proj.grad
                if layer is layers[1]:
                    reduce_ordinary_gradients(layer)
                    gradient, overflows = gradient.to_local(), overflows and mesh.get_rank() == 1
                if overflows:  # Only one rank sees it, and all have to skip the step.
                    gradient[-1, 0, 0] = torch.inf
                scaler.unscale_(optimizer)
                norm = torch.nn.utils.clip_grad_norm_(layer.parameters(), 0.1, foreach=options.get("foreach"))
                norms.append(full(norm))
                scaler.step(optimizer)
                scaler.update()
            assert scaler.get_scale() == 32
            outcomes.append([norms, [(full(p.grad), full(p)) for p in layer.parameters()]])
        assert_close(*outcomes)


@pytest.mark.parametrize("ranks", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_clipping_grad_scaler_and_each_adamw(ranks):
    run(clips_scales_and_steps, ranks)


def quantized(layer, scheme):
    for name, weights in layer.experts.named_parameters():
        setattr(layer.experts, name, torch.nn.Parameter(dt.quantize(weights.detach().mT, scheme).mT, False))
    return layer


def quantized_experts_match(mesh):
    x, mine = torch.randn(mesh.size(), 5, 128, requires_grad=True), mesh.get_rank()
    for scheme in SCHEMES:
        whole = quantized(dt.nn.MoE(128, 128, G, K), scheme)
        sharded = copy.deepcopy(whole)
        if mine:  # Rank 0's values count.
            sharded.experts.down_proj.buffer.zero_()
        parallelize_module(sharded, mesh, dt.distributed.ExpertParallel())
        with torch.no_grad():
            held, total = sharded.experts.down_proj.to_local(), whole.experts.down_proj
        assert held.nbytes * mesh.size() == total.nbytes and held.scales.stride()[1:] == total.scales.stride()[1:]
        results = [layer(x[mine]) for layer in (sharded, whole)]
        actual, expected = [(result, torch.autograd.grad(result.square().sum(), x)) for result in results]
        # Another number of rows may sum in another order, which can tip the rounding of a quantized activation.
        tolerance = 1e-2 if SCHEMES[scheme].activations else 1e-4
        torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance, msg=lambda text, s=scheme: f"{s}: {text}")

    whole.experts.down_proj = torch.nn.Parameter(dt.reorder(torch.randn(G, 128, 128), "bAc2a"), False)
    with pytest.raises(dt.InvalidArguments, match=r"down_proj is Packed.* expected each expert in bytes of its own"):
        parallelize_module(whole, mesh, dt.distributed.ExpertParallel())


@pytest.mark.parametrize("ranks", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_quantized_experts_match_one_process(ranks):
    run(quantized_experts_match, ranks)


def saves_quantized(mesh, folder):
    whole, other = (quantized(dt.nn.MoE(H, 32, G, K), "int4") for _ in range(2))
    saved, loaded = (parallelize_module(each, mesh, dt.distributed.ExpertParallel()) for each in (whole, other))
    checkpoint.save(saved.state_dict(), checkpoint_id=folder)
    checkpoint.load(loaded.state_dict(), checkpoint_id=folder)
    x = torch.randn(5, H)
    assert_close(loaded(x), saved(x))


def test_a_checkpoint_of_quantized_experts(tmp_path):
    run(saves_quantized, 2, tmp_path)


def on_a_2d_mesh(line):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "ep"))
    whole, layer = whole_and_sharded(mesh["ep"], shared_intermediate=16)
    fully_shard(layer.experts, mesh=mesh["dp"])
    fully_shard(layer, mesh=mesh)
    x = torch.randn(4, 6, H)
    for _ in range(2):
        norms = []
        for model, inputs in ((whole, x), (layer, x[line.get_rank()])):
            model.zero_grad()
            (model(inputs).square().mean() * 100).backward()
            if model is layer:
                for parameter in layer.experts.parameters():
                    parameter.grad /= mesh["ep"].size()
            norms.append(full(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)))
            torch.optim.SGD(model.parameters(), lr=0.1, foreach=True).step()
        assert_close(*norms)
        assert_close([full(p.grad) for p in layer.parameters()], [p.grad for p in whole.parameters()])
    assert layer.experts.down_proj.to_local().numel() * 4 == whole.experts.down_proj.numel()


@needs_fsdp2
def test_the_expert_dimension_of_a_2d_mesh_under_fsdp2():
    run(on_a_2d_mesh, 4)


def shard_experts(model, mesh):
    for layer in model.get_decoder().layers:
        parallelize_module(layer.mlp, mesh, dt.distributed.ExpertParallel())
    return model


def with_fsdp2(model, mesh):
    for layer in model.get_decoder().layers:
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def adapters_match(mesh, folder):
    """Each way averages the gradients over the ranks."""
    from tests.test_hf_peft import EXPERTS, adapted, pair, peft, some_tokens

    def adapt(model):
        return adapted([model], target_modules=["q_proj"], target_parameters=EXPERTS)[0]

    def damaged(model):
        """DDP gives every rank the first one's weights."""
        for parameter in model.parameters():
            if isinstance(parameter, dt.Packed) and mesh.get_rank():
                parameter.buffer.zero_()
        return model

    ways = {
        "DDP": lambda model: torch.nn.parallel.DistributedDataParallel(adapt(damaged(model))),
        "FSDP2": lambda model: with_fsdp2(adapt(model), mesh),
        "PEFT, then experts and FSDP2": lambda model: with_fsdp2(shard_experts(adapt(model), mesh), mesh),
        "experts, then PEFT": lambda model: adapt(shard_experts(model, mesh)),
    }
    tokens = torch.cat([some_tokens() for _ in range(mesh.size())])
    mine = tokens.chunk(mesh.size())[mesh.get_rank()]
    for scheme, names in (("mxfp4", list(ways)), (None, ["experts, then PEFT"])):
        torch.manual_seed(0)
        base, eager = pair(scheme=scheme, dense=scheme)
        (eager := adapt(eager))(tokens, labels=tokens).loss.backward()
        for name in names:
            (model := ways[name](copy.deepcopy(base)))(mine, labels=mine).loss.backward()
            trained = [p for p in model.parameters() if p.requires_grad]
            if name == "experts, then PEFT":
                for parameter in trained:
                    dist.all_reduce(parameter.grad.div_(mesh.size()))
            assert_close([full(p.grad) for p in trained], [p.grad for p in eager.parameters() if p.requires_grad])
        model.save_pretrained(folder, is_main_process=mesh.get_rank() == 0)
        dist.barrier()
        assert_close(peft.PeftModel.from_pretrained(base, folder)(tokens).logits, eager(tokens).logits)
        dist.barrier()

    model.set_experts_implementation("eager")
    with pytest.raises(dt.InvalidArguments, match=r"_proj is parametrized, as by an adapter"):
        model(mine)


@needs_fsdp2
@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, pytest.param(4, marks=pytest.mark.exhaustive)])
def test_adapters_on_quantized_weights_match_one_process(ranks, tmp_path):
    pytest.importorskip("peft")
    run(adapters_match, ranks, tmp_path)


def saves_pretrained(mesh, folder):
    from tests.tiny_models import some_tokens, tiny_pair

    ours, eager = tiny_pair("qwen3_moe")
    state = get_model_state_dict(shard_experts(ours, mesh), options=StateDictOptions(full_state_dict=True))
    if mesh.get_rank() == 0:
        ours.save_pretrained(folder, state_dict=state)
        tokens = some_tokens()
        assert_close(type(eager).from_pretrained(folder)(tokens).logits, eager(tokens).logits)


@pytest.mark.slow
def test_a_model_with_sharded_experts_is_saved_whole(tmp_path):
    pytest.importorskip("transformers")
    run(saves_pretrained, 2, tmp_path)
