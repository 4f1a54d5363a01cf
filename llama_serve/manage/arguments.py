"""The arguments of the management commands, and the server that they name."""

import argparse
import os
from typing import NoReturn

from llama_serve.config.file import read_settings
from llama_serve.config.settings import Settings
from llama_serve.errors import FatalError
from llama_serve.manage.client import AdminClient

URL_VARIABLE = "LLAMA_SERVE_URL"
KEY_VARIABLE = "LLAMA_SERVE_ADMIN_KEY"
_LOOPBACK_OF = {"0.0.0.0": "127.0.0.1", "::": "::1"}  # for a server that listens everywhere


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        if message.startswith("unrecognized arguments"):  # They may include a key.
            flags = [word.partition("=")[0] for word in message.split() if word.startswith("--")]
            message = f"unknown flag {flags[0]}" if flags else "too many arguments"
        raise FatalError(f"{message}; see {self.prog} --help")


def make_parser(command: str, purpose: str) -> argparse.ArgumentParser:
    parser = _Parser(prog=f"llama-serve {command}", description=purpose, allow_abbrev=False)
    if command == "ps":
        parser.add_argument("--json", action="store_true", help="print JSON, not a table")
    if command == "cancel":
        parser.add_argument("id", metavar="ID", help="from ps, the log, or X-Request-Id")
    if command in ("load", "unload"):
        parser.add_argument("model", metavar="MODEL")
    if command == "unload":
        parser.add_argument("--force", action="store_true", help="end the model's requests")
    server = parser.add_argument_group("the server", "A flag wins over --config, then a variable.")
    server.add_argument("--config", metavar="FILE", help="use its host, port and first admin key")
    server.add_argument("--url", help=f"such as https://llm.example/prefix. Also: {URL_VARIABLE}")
    server.add_argument("--host", help=f"Default: {Settings().host}")
    server.add_argument("--port", type=int, help=f"Default: {Settings().port}")
    server.add_argument("--admin_key", "--admin-key", metavar="KEY", help=f"Also: {KEY_VARIABLE}")
    return parser


def find_server(flags: argparse.Namespace) -> AdminClient:
    has_address = flags.host is not None or flags.port is not None
    if flags.url is not None and has_address:
        raise FatalError("give either --url, or --host and --port")
    settings = Settings() if flags.config is None else read_settings({"config": flags.config})
    url = flags.url
    if url is None and not has_address and flags.config is None:
        url = os.environ.get(URL_VARIABLE) or None
    if url is None:
        host = (settings.host if flags.host is None else flags.host).strip("[]")
        host, port = (
            _LOOPBACK_OF.get(host, host),
            settings.port if flags.port is None else flags.port,
        )
        if not 0 < port < 2**16:
            raise FatalError(f"no server listens on port {port}; give the server's --port")
        url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    key = flags.admin_key or next(iter(settings.admin_key), "") or os.environ.get(KEY_VARIABLE, "")
    return AdminClient(url, key.strip())
