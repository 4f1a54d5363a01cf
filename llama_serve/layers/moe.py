"""A mixture of experts: a router sends each token through a few of many gated MLPs.

Ranks split the intermediate units of every expert, as they do a plain MLP's. So their loads are
even whichever experts are chosen, and the layer costs the usual one all-reduce.
"""

from torch import Tensor

from llama_serve.backends.specs import Activation, Norm, Routing
from llama_serve.layers.block import ForwardPass
from llama_serve.layers.loader import Loader, Split
from llama_serve.layers.mlp import MLP, find_activation


class MoE:
    cache_spec = None

    def __init__(
        self,
        load: Loader,
        hidden_size: int,
        expert_size: int,  # one expert's intermediate size
        activation: str | Activation,  # as config.json's hidden_act, or spelt out
        routing: Routing,
        *,
        shared: MLP | None = None,  # experts that every token goes through
        bias: bool = False,  # in the experts' projections
    ) -> None:
        _check(routing)
        if isinstance(activation, str):
            activation = find_activation(activation)
        units = Split(load.shard.ffn(load.layer, expert_size), expert_size)
        self.router = load.router("gate", hidden_size, routing)
        self.experts = (load / "experts").experts(hidden_size, units, routing, activation, bias)
        self.shared = shared

    def __call__(self, x: Tensor, step: ForwardPass) -> Tensor:
        routes = step.ops.route(step.batch, x, self.router)
        shared = self.shared(x, step) if self.shared else None
        return step.ops.experts(x, routes, self.experts, shared)


class MlpBesideMoE:
    """Gemma 4's sum of a dense MLP and a mixture. It takes the hidden state with no norm.

    Each branch has its own norms before and after, and so its own all-reduce.
    """

    cache_spec = None

    def __init__(self, load: Loader, hidden_size: int, mlp: MLP, moe: MoE) -> None:
        self.mlp, self.moe = mlp, moe
        self.before_mlp = load.norm("pre_feedforward_layernorm", hidden_size)
        self.after_mlp = load.norm("post_feedforward_layernorm_1", hidden_size)
        self.before_moe = load.norm("pre_feedforward_layernorm_2", hidden_size)
        self.after_moe = load.norm("post_feedforward_layernorm_2", hidden_size)
        weight = load.vector("mlp.gate.scale", hidden_size, scale=hidden_size**-0.5)
        self.before_router = Norm(weight, load.norm_eps)

    def __call__(self, x: Tensor, step: ForwardPass) -> Tensor:
        ops, norm = step.ops, step.ops.rms_norm
        dense = ops.all_reduce(self.mlp(norm(x, self.before_mlp), step))
        routes = ops.route(step.batch, norm(x, self.before_router), self.moe.router)
        sparse = ops.all_reduce(ops.experts(norm(x, self.before_moe), routes, self.moe.experts))
        return ops.add(norm(dense, self.after_mlp), norm(sparse, self.after_moe))


def _check(routing: Routing) -> None:
    count, groups, top_groups = routing.num_experts, routing.num_groups, routing.top_groups
    size, spare = divmod(count, groups)
    if spare or top_groups > groups or (size < 2 and top_groups < groups):
        raise ValueError(f"{count} experts cannot form {groups} groups to choose {top_groups} of")
    if routing.top_k > size * top_groups:
        raise ValueError(f"a token cannot choose {routing.top_k} of {size * top_groups} experts")
