"""The page at `/`: its files, and the routes that only it needs."""

import flask

from llama_serve.api.ui.files import file
from llama_serve.api.ui.inspector import inspect
from llama_serve.api.ui.markdown import markdown
from llama_serve.api.ui.reply_reader import read_reply
from llama_serve.api.ui.status import status

routes = flask.Blueprint("page", __name__)
routes.get("/")(file)  # Ollama's command line also asks for this, before anything else.
routes.get("/index.html")(file)  # Unlike "/", it is found under any prefix.
routes.get("/page/<name>")(file)
routes.get("/page/status")(status)
routes.post("/page/inspect")(inspect)
routes.post("/page/markdown")(markdown)
routes.post("/page/read_reply")(read_reply)

# These need no key and answer while the model loads, so that the page can show the server's state.
OPEN_ENDPOINTS = {"page.file"}
