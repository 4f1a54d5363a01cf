"""Race llama_serve against llama.cpp's llama-server: `python -m benchmarks --help`. Linux only."""


class BenchmarkError(Exception):
    """A figure cannot be taken, or would not mean what it claims."""
