"""Servers that register with a gateway: the members that it keeps, and their heartbeats."""

import logging
import threading
import time
from dataclasses import dataclass, field, replace
from typing import Annotated, NamedTuple

import msgspec
from msgspec import Meta, Struct

from llama_serve.api.core.catalog import Catalog
from llama_serve.api.gateway.http_client import NETWORK_ERRORS, Peer, bearer, describe
from llama_serve.api.gateway.pool import Pool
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
    sees_images: bool = False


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


class _Link(NamedTuple):
    """One of a member's models, as an upstream in the pool of the gateway's model of that name."""

    offer: Offer
    pool: Pool
    upstream: Upstream


@dataclass
class _Member:
    api_key: str | None
    links: dict[str, _Link] = field(default_factory=dict)  # by the model's name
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
            if url in self._members and self._members[url].api_key != heartbeat.api_key:
                self._drop(url, "it has restarted")
            member = self._members.setdefault(url, _Member(heartbeat.api_key))
            if member.expiry:
                member.expiry.cancel()
            member.expiry = threading.Timer(heartbeat.lease_s, self._expire, [url])
            member.expiry.daemon = True
            member.expiry.start()

            offers = {offer.name: offer for offer in heartbeat.models}
            for name, link in list(member.links.items()):
                is_offered = name in offers and offers[name].role == link.offer.role
                # A reload of the gateway's config may have removed or replaced the model.
                if not (is_offered and self._model_of(link)):
                    self._unlink(member.links.pop(name))
                if not is_offered:
                    logger.warning("%s has withdrawn the model %s", url, name)

            receipt = Receipt()
            for name, offer in offers.items():
                try:
                    known = member.links.get(name)
                    link = self._renew(known, offer) if known else self._link(url, offer, member)
                except _RefusedError as error:
                    receipt.refusals.append(f"{name}: {error}")
                    continue
                member.links[name] = link
                link.upstream.sees_images = offer.sees_images
                if link.upstream.has_failed:
                    receipt.unreachable = f"{link.upstream} ({link.upstream.problem})"
            return receipt

    def _model_of(self, link: _Link) -> RemoteModel | None:
        model = self._catalog.get(link.offer.name)
        return model if isinstance(model, RemoteModel) and model.pool is link.pool else None

    def _link(self, url: str, offer: Offer, member: _Member) -> _Link:
        model = self._catalog.get(offer.name) or self._new_model(offer)
        if not isinstance(model, RemoteModel):
            raise _RefusedError(_TAKEN)
        if model.role != offer.role:
            raise _RefusedError(f"the gateway's model of this name has the role {model.role}")
        upstream = Upstream(url, offer.name, member.api_key)
        model.pool.add(upstream)
        upstream.watch()
        if not self._catalog.get(offer.name):
            self._catalog.add(model)
        logger.warning("%s has registered with the model %s", url, offer.name)
        return _Link(offer, model.pool, upstream)

    def _renew(self, link: _Link, offer: Offer) -> _Link:
        """Take over new aliases or a new context length, if this member alone serves the model."""
        # A member may know a model's context length only while the model is loaded.
        max_seq_len = offer.max_seq_len or link.offer.max_seq_len
        offer = msgspec.structs.replace(offer, max_seq_len=max_seq_len)
        model = self._model_of(link)
        if model and offer != link.offer and link.pool.upstreams == (link.upstream,):
            self._catalog.put(replace(model, settings=self._new_model(offer).settings))
        return link._replace(offer=offer)

    def _unlink(self, link: _Link) -> None:
        link.upstream.drop()
        link.pool.remove(link.upstream)
        if not link.pool.upstreams and self._model_of(link):
            self._catalog.remove(link.offer.name)

    def _new_model(self, offer: Offer) -> RemoteModel:
        """A model for a name that no configured model has. Its members set its sampling."""
        taken = {
            name.lower()
            for model in self._catalog.models
            if not isinstance(model, RemoteModel) or model.settings.upstreams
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
        for link in self._members.pop(url).links.values():
            self._unlink(link)
        logger.warning("%s is dropped: %s", url, reason)


def register_with_gateway(settings: Settings, catalog: Catalog, port: int) -> None:
    """Start a thread that offers the gateway the current catalog, until the server stops."""
    assert settings.register
    gateway = Peer(settings.register)
    headers = bearer(settings.registration_secret) | {"Content-Type": "application/json"}
    url = settings.advertise_url and Peer(settings.advertise_url).url

    def keep_beating() -> None:
        last_outcome = ""
        while True:
            offers = tuple(
                Offer(m.name, m.role, m.settings.aliases, m.max_seq_len, m.sees_images)
                for m in catalog.models
            )
            heartbeat = Heartbeat(models=offers, port=port, url=url, api_key=GATEWAY_KEY)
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
