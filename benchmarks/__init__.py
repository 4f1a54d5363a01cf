"""Race llama_serve against llama.cpp's llama-server: `python -m benchmarks --help`. Linux only."""


class BenchmarkError(Exception):
    """A measurement failed, or would not measure what it claims to."""
