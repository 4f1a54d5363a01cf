"""Servers that register with a gateway: the members that it keeps, and their heartbeats."""

import logging
import threading
import time
from dataclasses import dataclass, field
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from llama_serve.api.core.catalog import Catalog, LocalModel
from llama_serve.api.gateway.http_client import NETWORK_ERRORS, Peer, bearer, describe
from llama_serve.api.gateway.remote import RemoteModel
from llama_serve.api.gateway.response import message_of
from llama_serve.api.gateway.upstream import Upstream
from llama_serve.api.http.auth import GATEWAY_KEY
from llama_serve.api.http.wildcards import matches
from llama_serve.config.settings import Count, Role, Seconds, Settings, Text, Url

REGISTER_ROUTE = "/gateway/register"
LEASE_S = 7.0
HEARTBEAT_EVERY_S = 2  # LEASE_S outlasts two lost heartbeats.
HEARTBEAT_TIMEOUT_S = 3
_TAKEN = "a model of the gateway's own has this name"

logger = logging.getLogger(__name__)


class Offer(Struct, frozen=True):
    name: Text
    role: Role = "chat"
    aliases: tuple[Text, ...] = ()
    max_seq_len: Count | None = None


class Heartbeat(Struct, frozen=True, kw_only=True):
    """A member's whole state, so that a restarted gateway needs only the next heartbeat."""

    models: Annotated[tuple[Offer, ...], Meta(max_length=256)]
    port: Annotated[int, Meta(ge=1, le=65_535)]  # on the address that the heartbeat comes from
    url: Url | None = None  # overrides that address and port
    api_key: Annotated[str, Meta(pattern=r"\A[!-~]+\Z")] | None = None
    lease_s: Seconds = LEASE_S  # how long the member is kept without another heartbeat


class Receipt(Struct):
    refusals: list[str] = []
    unreachable: str = ""  # the URL at which the gateway cannot reach the member, and why


@dataclass
class _Member:
    heartbeat: Heartbeat
    upstreams: dict[Offer, tuple[RemoteModel, Upstream]] = field(default_factory=dict)
    expiry: threading.Timer | None = None


class _RefusedError(Exception):
    pass


class Members:
    def __init__(self, catalog: Catalog, settings: Settings) -> None:
        self._catalog, self._settings = catalog, settings
        self._members: dict[str, _Member] = {}  # by URL
        self._lock = threading.Lock()

    def take_heartbeat(self, url: str, heartbeat: Heartbeat) -> Receipt:
        with self._lock:
            if url in self._members and self._members[url].heartbeat != heartbeat:
                self._drop(url, "it has restarted")
            member = self._members.setdefault(url, _Member(heartbeat))
            if member.expiry:
                member.expiry.cancel()
            member.expiry = threading.Timer(heartbeat.lease_s, self._expire, [url])
            member.expiry.daemon = True
            member.expiry.start()

            receipt = Receipt()
            for offer in heartbeat.models:
                try:
                    if offer not in member.upstreams:
                        member.upstreams[offer] = self._add_upstream(url, offer, heartbeat.api_key)
                except _RefusedError as error:
                    receipt.refusals.append(f"{offer.name}: {error}")
            for _, upstream in member.upstreams.values():
                if upstream.has_failed:
                    receipt.unreachable = f"{upstream} ({upstream.problem})"
            return receipt

    def _add_upstream(
        self, url: str, offer: Offer, api_key: str | None
    ) -> tuple[RemoteModel, Upstream]:
        model = self._catalog.get(offer.name) or self._new_model(offer)
        if not isinstance(model, RemoteModel):
            raise _RefusedError(_TAKEN)
        if model.role != offer.role:
            raise _RefusedError(f"the gateway's model of this name has the role {model.role}")
        upstream = Upstream(url, offer.name, api_key)
        model.pool.add(upstream)
        upstream.watch()
        if not self._catalog.get(offer.name):
            self._catalog.add(model)
        logger.warning("%s has registered with the model %s", url, offer.name)
        return model, upstream

    def _new_model(self, offer: Offer) -> RemoteModel:
        """A model for a name that no configured model has. Its members set its sampling."""
        taken = {
            name.lower()
            for model in self._catalog.models
            if isinstance(model, LocalModel) or model.settings.upstreams
            for name in (model.name, model.settings.model or model.name, *model.settings.aliases)
        }
        taken |= {f"{name}:latest" for name in taken}  # as Ollama's clients send them
        if offer.name.lower() in taken:
            raise _RefusedError(_TAKEN)
        settings = Settings(
            alias=offer.name,
            aliases=tuple(alias for alias in offer.aliases if not matches(alias, taken)),
            max_seq_len=offer.max_seq_len,
            max_gen_len=self._settings.max_gen_len,
            upstream_timeout=self._settings.upstream_timeout,
        )
        return RemoteModel(name=offer.name, role=offer.role, settings=settings)

    def _expire(self, url: str) -> None:
        with self._lock:
            member = self._members.get(url)
            if member and member.expiry is threading.current_thread():  # not renewed meanwhile
                self._drop(url, "its heartbeats have stopped")

    def _drop(self, url: str, reason: str) -> None:
        for model, upstream in self._members.pop(url).upstreams.values():
            upstream.drop()
            model.pool.remove(upstream)
            if not model.pool.upstreams:
                self._catalog.remove(model.name)
        logger.warning("%s is dropped: %s", url, reason)


def register_with_gateway(settings: Settings, catalog: Catalog, port: int) -> None:
    """Start a thread that sends heartbeats to the gateway for as long as the server runs."""
    assert settings.register
    gateway = Peer(settings.register)
    headers = bearer(settings.registration_secret) | {"Content-Type": "application/json"}
    heartbeat = Heartbeat(
        models=tuple(
            Offer(m.name, m.role, m.settings.aliases, m.max_seq_len) for m in catalog.models
        ),
        port=port,
        url=settings.advertise_url and Peer(settings.advertise_url).url,
        api_key=GATEWAY_KEY,
    )

    def keep_beating() -> None:
        last_outcome = ""
        while True:
            if (outcome := _beat(gateway, headers, heartbeat, settings.host)) != last_outcome:
                logger.warning("the gateway %s %s", gateway.url, outcome)
            last_outcome = outcome
            time.sleep(HEARTBEAT_EVERY_S)

    threading.Thread(target=keep_beating, name="heartbeats", daemon=True).start()


def _beat(gateway: Peer, headers: dict[str, str], heartbeat: Heartbeat, host: str) -> str:
    """Send one heartbeat, and return the outcome as words for the log."""
    try:
        response, body = gateway.fetch(
            REGISTER_ROUTE, headers, HEARTBEAT_TIMEOUT_S, msgspec.json.encode(heartbeat)
        )
        if response.status != 200:
            return f"answers {response.status}, still trying: {message_of(body) or response.reason}"
        receipt = msgspec.json.decode(body, type=Receipt)
    except (*NETWORK_ERRORS, msgspec.DecodeError) as error:
        return f"does not answer, still trying: {describe(error)}"
    if receipt.unreachable:
        return f"cannot reach this server at {receipt.unreachable}; {_advice(host)}"
    if receipt.refusals:
        return f"refuses {'; '.join(receipt.refusals)}"
    return "has registered this server"


def _advice(host: str) -> str:
    if host in ("localhost", "::1") or host.startswith("127."):
        return f"--host {host} serves only this machine, so give --host 0.0.0.0"
    return "check the firewall, or give the right address with --advertise_url"
