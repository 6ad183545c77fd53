"""Read a fused step out of a model's modules, making sure that each is the one that its family has there."""

from __future__ import annotations

import sys

from torch import Tensor, nn
from transformers import PreTrainedModel

from ...core.types import FLOAT_DTYPES
from ..experts import bind_experts
from ..shortcuts import own_class
from .families import FAMILIES, Part
from .fused import Attention, Dense, FusedStep, Layer, Mlp, Norm, Projection, Sparse
from .stock import Declined
from .tape import alias


def read_step(model: PreTrainedModel) -> FusedStep:
    """Raises `Declined` if the model has no fused step. Whether its code is transformers' own is for `stock` to say."""
    try:
        return _Reader(model).step()
    except AttributeError as error:
        raise Declined(f"the model is not laid out as its family was: {error}") from error


class _Reader:
    def __init__(self, model: PreTrainedModel) -> None:
        package, _, folder = type(model).__module__.rpartition(".")[0].rpartition(".")
        family = FAMILIES.get(folder) if package == "transformers.models" else None
        if family is None or type(model).__name__ != f"{family.prefix}ForCausalLM":
            raise Declined(f"{type(model).__name__} is not one of the families that have one")
        self.model, self.config, self.family = model, model.config, family
        self.classes = vars(sys.modules[type(model).__module__])
        self.body = self.child(model, "model", "Model")
        self.embedding = self.child(self.body, "embed_tokens", nn.Embedding)
        self.dtype = self.embedding.weight.dtype
        if self.dtype not in FLOAT_DTYPES:
            raise Declined(f"the model is in {self.dtype}")

    def is_a(self, module: nn.Module, kind: str | type) -> bool:
        """A name stands for the family's class that ends in it."""
        return own_class(module) is (self.classes.get(self.family.prefix + kind) if isinstance(kind, str) else kind)

    def child(self, parent: nn.Module, name: str, kind: str | type) -> Part:
        module: Part = getattr(parent, name)
        if not self.is_a(module, kind):
            raise Declined(f"{type(parent).__name__}.{name} is a {type(module).__name__}")
        return module

    def tensor(self, module: nn.Module, name: str) -> Tensor:
        tensor: Tensor = getattr(module, name)
        if tensor.dtype != self.dtype:
            raise Declined(f"{type(module).__name__}.{name} is in {tensor.dtype}, and the embedding in {self.dtype}")
        return alias(tensor)

    def norm(self, parent: nn.Module, name: str) -> Norm:
        module = self.child(parent, name, "RMSNorm")
        return Norm(self.tensor(module, "weight"), module.variance_epsilon)

    def linears(self, parent: nn.Module, *names: str) -> Projection:
        return self.projection(*(self.child(parent, name, nn.Linear) for name in names))

    def projection(self, *modules: nn.Module) -> Projection:
        biases = [None if getattr(each, "bias", None) is None else self.tensor(each, "bias") for each in modules]
        return Projection([self.tensor(each, "weight").mT for each in modules], biases)

    def step(self) -> FusedStep:
        is_scaled = self.family.has_multipliers
        count = min(len(self.body.layers), self.config.num_hidden_layers)
        return FusedStep(
            embedding=self.embedding,
            embedding_scale=self.body.embedding_multiplier if is_scaled else 1.0,
            rotary=self.child(self.body, "rotary_emb", "RotaryEmbedding"),
            layers=[self.layer(index) for index in range(count)],
            norm=self.norm(self.body, "norm"),
            head=self.linears(self.model, "lm_head"),
            logits_divisor=self.config.logits_scaling if is_scaled else 1.0,
        )

    def layer(self, index: int) -> Layer:
        layer = self.body.layers[index]
        if not self.is_a(layer, "DecoderLayer"):
            raise Declined(f"layer {index} is a {type(layer).__name__}")
        scale = layer.residual_multiplier if self.family.has_multipliers else 1.0
        return Layer(self.attention(layer, index), self.feed_forward(layer), scale)

    def attention(self, layer: nn.Module, index: int) -> Attention:
        family, module = self.family, self.child(layer, "self_attn", "Attention")
        if module.layer_idx != index or not module.is_causal:
            raise Declined(f"the attention of layer {index} has been moved, or is not causal")
        q_norm = k_norm = None
        if family.has_qk_norm(module):
            q_norm, k_norm = self.norm(module, "q_norm"), self.norm(module, "k_norm")
            if q_norm.eps != k_norm.eps:
                raise Declined(f"the norms of q and k in layer {index} differ in eps")
        qkv = self.linears(module, "q_proj", "k_proj", "v_proj")
        return Attention(
            norm=self.norm(layer, "input_layernorm"),
            qkv=qkv,
            output=self.linears(module, "o_proj"),
            heads=qkv.weights[0].shape[1] // module.head_dim,
            scale=module.scaling,
            q_norm=q_norm.weight if q_norm else None,
            k_norm=k_norm.weight if k_norm else None,
            eps=q_norm.eps if q_norm else 1e-6,
            window=family.window(self.config, index),
            sinks=alias(module.sinks) if family.has_sinks else None,
            has_half_tables=family.has_half_tables,
            clip=module.config.clip_qkv if family.clips_qkv else None,
        )

    def mlp(self, parent: nn.Module, name: str) -> Mlp:
        module = self.child(parent, name, "MLP")
        return Mlp(self.linears(module, "gate_proj", "up_proj"), module.act_fn, self.linears(module, "down_proj"))

    def feed_forward(self, layer: nn.Module) -> Dense | Sparse:
        family, norm = self.family, self.norm(layer, "post_attention_layernorm")
        block = getattr(layer, family.block)
        if not self.is_a(block, family.block_class):
            return Dense(norm, self.mlp(layer, family.block))
        router, experts = self.child(block, family.router, family.router_class), self.child(block, "experts", "Experts")
        return Sparse(
            norm=norm,
            router=Projection([alias(router.weight).mT], [None]) if family.has_f32_router else self.projection(router),
            has_f32_router=family.has_f32_router,
            routing=family.routing(router),
            experts=bind_experts(experts, self.dtype, self.embedding.weight.device),
            shared=self.mlp(block, family.shared) if family.shared else None,
            shared_gate=self.linears(block, family.shared_gate) if family.shared_gate else None,
        )
