"""What the server says once it is ready: where it listens, and a line for each model."""

import logging
import socket
from collections.abc import Sequence

from llama_serve.api.core.model import LocalModel, Model
from llama_serve.api.gateway import RemoteModel
from llama_serve.api.http.cors import is_loopback
from llama_serve.config.settings import Settings
from llama_serve.ipc.port import url_of
from llama_serve.logs import count, flush_log

log = logging.getLogger(__name__)


def announce(models: Sequence[Model], settings: Settings, listener: socket.socket) -> None:
    log.info("serving at %s", url_of(listener))
    width = max((len(model.name) for model in models), default=0)
    for model in models:
        log.info("  %-*s  %s: %s", width, model.name, model.role, _describe(model))
    if settings.takes_members:
        log.info("  and the models of servers that register")
    if not (is_loopback(listener.getsockname()[0]) or settings.needs_key):
        log.warning(
            "WARNING: anyone who can reach this port may use the server; set --api_key or "
            "--database, or listen on --host 127.0.0.1"
        )
    flush_log()  # Whoever finds the server ready finds these lines too.


def _describe(model: Model) -> str:
    if isinstance(model, RemoteModel):
        return f"passed on to {', '.join(map(str, model.pool.upstreams))}"
    assert isinstance(model, LocalModel)
    limits = model.limits
    if limits.backend == "transformers":
        unquantized = " and not quantized" if model.settings.quantize else ""
        return (
            f"runs through transformers, unsplit: {limits.device}, {limits.dtype}{unquantized}, "
            f"context {limits.max_seq_len}"
        )
    stages = f" in {limits.num_stages} stages" if limits.num_stages > 1 else ""
    return (
        f"{count(limits.num_ranks, 'rank')}{stages}, {limits.backend} back end, "
        f"{limits.quantization or limits.dtype}, context {limits.max_seq_len}, "
        f"{count(limits.max_batch_size, 'request')} at once, "
        f"KV cache of {limits.kv_cache_tokens} tokens"
    )
