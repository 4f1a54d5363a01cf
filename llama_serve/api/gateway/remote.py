"""A model whose requests go to other servers."""

import secrets
import weakref
from dataclasses import dataclass, field

import flask

from llama_serve.api.core.catalog import Model
from llama_serve.api.core.meter import current_meter
from llama_serve.api.dialects.base import RouteSpec, WithHistory
from llama_serve.api.gateway.counts import note_ticket
from llama_serve.api.gateway.pool import Pool
from llama_serve.api.gateway.relay import Relay
from llama_serve.api.gateway.request import ClientRequest, read_via
from llama_serve.api.gateway.upstream import Upstream
from llama_serve.api.http.errors import ApiError
from llama_serve.config.settings import UNNAMED, Settings

# A pool outlives its model's place in the catalog for as long as a request uses it.
_POOLS: weakref.WeakSet[Pool] = weakref.WeakSet()


@dataclass(frozen=True, kw_only=True, eq=False)
class RemoteModel(Model):
    pool: Pool = field(default_factory=Pool)
    id: str = field(default_factory=lambda: secrets.token_hex(8))

    def __post_init__(self) -> None:
        _POOLS.add(self.pool)

    @property
    def sees_images(self) -> bool:
        return any(upstream.sees_images for upstream in self.pool.upstreams)

    def forward(self, spec: RouteSpec | None, with_history: WithHistory) -> flask.Response:
        """Answer the current request from an upstream, in place of its view."""
        via, meter = read_via(), current_meter()
        if self.id in via:
            raise ApiError(508, f"The upstreams of {self.name} lead back to it; check their URLs")
        note_ticket()  # A gateway may stand behind another.
        request = ClientRequest(
            spec, with_history, self.settings, [*via, self.id], meter.cache_salt
        )
        if spec:
            meter.admit(request.estimated_tokens)
        return Relay(self, self.pool, request, meter).respond()

    def retire(self) -> None:
        """Stop probing the upstreams of a model that has left the catalog. Its requests finish."""
        for upstream in self.pool.upstreams:
            upstream.drop()


def close_remote_models() -> None:
    """End every relayed request with an error, so that it is charged and its client is told."""
    for pool in [*_POOLS]:
        pool.is_closed = True


def remote_model(settings: Settings) -> RemoteModel:
    """Make the model for a table with `upstreams`, and start probing. A bad URL is a FatalError."""
    name = settings.alias or settings.model or UNNAMED
    model = RemoteModel(name=name, role=settings.role or "chat", settings=settings)
    for url in dict.fromkeys(settings.upstreams):
        upstream = Upstream(url, settings.model or settings.alias, settings.upstream_api_key)
        model.pool.add(upstream)
        upstream.watch()
    return model
