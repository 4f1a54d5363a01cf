"""Models that other servers run: passing requests on to them, and letting such servers register.

Start at relay.py. It has a request rewritten (request.py), given an upstream (pool.py) and sent
(http_client.py), and the answer rewritten (response.py) and counted (usage.py). What differs
between dialects is in their `RouteSpec`s. registration.py is apart from all that.
"""

from llama_serve.api.gateway.registration import register_with_gateway
from llama_serve.api.gateway.remote import RemoteModel, close_remote_models, remote_model
from llama_serve.api.gateway.routes import routes

__all__ = ["RemoteModel", "close_remote_models", "register_with_gateway", "remote_model", "routes"]
