"""Models that other servers run: passing requests on to them, and letting such servers register.

A request is rewritten (outgoing), given to an upstream (pool) and sent (peer). Its answer is
rewritten (reply) and counted (tally). relay.py leads it through those steps, so start there.
Registration is apart from all that: heartbeats on one side, members on the other.
"""

from llama_serve.api.gateway.registration import register_with_gateway
from llama_serve.api.gateway.remote import RemoteModel, remote_model
from llama_serve.api.gateway.routes import routes

__all__ = ["RemoteModel", "register_with_gateway", "remote_model", "routes"]
