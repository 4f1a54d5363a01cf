"""Works out what a model takes of a CPU rank's memory besides its weights and caches."""

import gc
from pathlib import Path

import psutil

from llama_serve.backends.cpu.replay import round_width
from llama_serve.config.settings import Settings
from llama_serve.engine.sampling.grammar import GrammarCompiler
from llama_serve.host import return_freed_memory
from llama_serve.layers.manifest import Manifest
from llama_serve.layers.source import ModelSource
from llama_serve.text.load import read_served_text
from llama_serve.weights.checkpoint import EMBEDDING, HEAD

HIDDEN_BUFFERS = 4  # the residual stream, its norm, and the outputs of this layer and the last


def estimate_step_bytes(source: ModelSource, manifest: Manifest, num_tokens: int) -> int:
    """Return the memory of the cpu back end's buffers, after a step of `num_tokens`.

    Besides hidden states, they hold what passes between a layer's matmuls, in fp32. Similar
    widths share a buffer. Experts take turns with buffers of their own, and one of them may get
    every token. The head takes a few rows at a time, and is left out.
    """
    experts = (part.name for _, parts in manifest.expert_stacks for part in parts)
    left_out = {EMBEDDING, HEAD, *experts}
    matmuls = [parts for parts in manifest.matmuls if parts[0].name not in left_out]
    hidden, widths, widest_input = source.config.hidden_size, set(), 0
    for parts in matmuls:
        inputs, outputs = sum(map(len, parts[0].column_runs)), sum(len(p.rows) for p in parts)
        widths.add(inputs if outputs == hidden else outputs)
        widest_input = max(widest_input, inputs)
    buffers = {round_width(width): width for width in sorted(widths)}
    # A matmul first copies its input, in int8 for quantized weights.
    copy_bytes = widest_input * (1 if source.list_formats() else 4)
    floats = HIDDEN_BUFFERS * hidden + sum(buffers.values())
    if units := [len(parts[0].rows) for _, parts in manifest.expert_stacks[::2]]:
        floats += 3 * max(units) + hidden  # an expert's gates, ups and activations, and its result
    return num_tokens * (4 * floats + copy_bytes)


def measure_tokenizer_bytes(path: Path, settings: Settings, vocab_size: int) -> int:
    """Return what rank 0 holds for grammars: a tokenizer, and an index of its vocabulary.

    Their size depends on the libraries that build them, so this builds them too.
    """
    before = _measure_own_bytes()
    compiler = GrammarCompiler(read_served_text(path, settings), vocab_size)
    after = _measure_own_bytes()
    del compiler
    return max(after - before, 0)


def _measure_own_bytes() -> int:
    gc.collect()
    return_freed_memory()
    usage = psutil.Process().memory_info()
    return int(usage.rss - usage.shared)
