"""A member's half of registration: offering its models to a gateway, again and again."""

import logging
import threading
import time

import msgspec

from llama_serve.api.core.catalog import Catalog
from llama_serve.api.gateway.http_client import NETWORK_ERRORS, Peer, bearer, describe
from llama_serve.api.gateway.refusals import message_of
from llama_serve.api.gateway.registration import REGISTER_ROUTE, Heartbeat, Offer, Receipt
from llama_serve.api.http.auth import GATEWAY_KEY
from llama_serve.config.settings import Settings

EVERY_S = 2  # The lease outlasts two that are lost.
TIMEOUT_S = 3

logger = logging.getLogger(__name__)


def register_with_gateway(settings: Settings, catalog: Catalog, port: int) -> None:
    """Returns at once. A thread keeps trying for as long as the server runs."""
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
        last_news = ""
        while True:
            if (news := _beat(gateway, headers, heartbeat, settings.host)) != last_news:
                logger.warning("the gateway %s %s", gateway.url, news)
            last_news = news
            time.sleep(EVERY_S)

    threading.Thread(target=keep_beating, name="heartbeats", daemon=True).start()


def _beat(gateway: Peer, headers: dict[str, str], heartbeat: Heartbeat, host: str) -> str:
    """Send one, and tell how it went."""
    try:
        response, body = gateway.fetch(
            REGISTER_ROUTE, headers, TIMEOUT_S, msgspec.json.encode(heartbeat)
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
