"""The commands that manage a running server over HTTP: ps, cancel, load, unload and reload."""

from llama_serve.manage.command import COMMANDS, main

__all__ = ["COMMANDS", "main"]
