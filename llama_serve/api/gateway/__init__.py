"""Models that other servers run: passing requests on to them, and letting such servers register."""

from llama_serve.api.gateway.blueprint import routes
from llama_serve.api.gateway.heartbeats import register_with_gateway
from llama_serve.api.gateway.remote import RemoteModel, remote_model

__all__ = ["RemoteModel", "register_with_gateway", "remote_model", "routes"]
