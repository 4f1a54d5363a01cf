"""`llama-serve check`: tests and times a back end on this machine, with random weights."""

from llama_serve.check.command import main

__all__ = ["main"]
