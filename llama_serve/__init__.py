"""A multi-rank LLM server that passes for llama.cpp's and OpenAI's.

The public surface is the command line and the HTTP routes. Every module here is internal.
"""

__all__: list[str] = []
__version__ = "0.1.0"
