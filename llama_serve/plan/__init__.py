"""`llama-serve plan`: what each rank would hold of the models, worked out from their headers."""

from llama_serve.plan.command import main

__all__ = ["main"]
