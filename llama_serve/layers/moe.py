"""A mixture of experts: a router sends each token through a few of many gated MLPs.

Ranks split the intermediate units of every expert, as they do a plain MLP's. So their loads are
even whichever experts are chosen, and the layer costs the usual one all-reduce.
"""

from torch import Tensor

from llama_serve.backends.base import ExpertMlps, Routing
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
        activation: str,  # config.json's hidden_act
        routing: Routing,
        *,
        shared: MLP | None = None,  # experts that every token goes through
    ) -> None:
        _check(routing)
        units = Split(load.shard.ffn(load.layer, expert_size), expert_size)
        self.router = load.router("gate", hidden_size, routing)
        stacks = load.experts("experts", hidden_size, units, routing)
        self.experts = ExpertMlps(*stacks, find_activation(activation))
        self.shared = shared

    def __call__(self, x: Tensor, step: ForwardPass) -> Tensor:
        routes = step.ops.route(step.batch, x, self.router)
        shared = self.shared(x, step) if self.shared else None
        return step.ops.experts(x, routes, self.experts, shared)


def _check(routing: Routing) -> None:
    count, groups, top_groups = routing.num_experts, routing.num_groups, routing.top_groups
    size, spare = divmod(count, groups)
    if spare or top_groups > groups or (size < 2 and top_groups < groups):
        raise ValueError(f"{count} experts cannot form {groups} groups to choose {top_groups} of")
    if routing.top_k > size * top_groups:
        raise ValueError(f"a token cannot choose {routing.top_k} of {size * top_groups} experts")
