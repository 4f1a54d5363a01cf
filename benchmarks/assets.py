"""Builds the GGUF files and llama.cpp's programs for the benchmarks, on first use."""

import functools
import os
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import psutil
from gguf import GGUFReader, ReaderTensor

from benchmarks import BenchmarkError

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MEDIUM = "HuggingFaceTB/SmolLM2-360M-Instruct"
LARGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
MIXTURE = "ibm-granite/granite-3.1-1b-a400m-instruct"
HYBRID = "random/Qwen3.6-35B-A3B"  # only its widths
HYBRID_SERVERS = 3  # Its file has as many layers as let this many servers hold it at once.
HYBRID_ENDS_BYTES, HYBRID_FOUR_LAYERS_BYTES = 0.7e9, 2.1e9
KV_BYTES = 2
RANDOM_LAYERS = 8  # enough of the large model to miss every cache

HERE = Path(__file__).parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "llama_serve"


@dataclass(frozen=True)
class File:
    """A GGUF file, which both servers run."""

    model_id: str
    type: str  # bf16, or a name that llama-quantize knows
    is_hollow: bool = False  # the same vocabulary and layers, with almost no weights
    is_random: bool = False  # RANDOM_LAYERS layers, all of whose matrices are blocks of `type`

    def __str__(self) -> str:
        if self.model_id == HYBRID:
            return f"35B-A3B, {count_hybrid_layers()} random layers, {self.type}"
        size = "1B-A400M" if self.model_id == MIXTURE else self.model_id.split("-")[1]
        layers = f", {RANDOM_LAYERS} random layers," * self.is_random
        return f"{size}{layers} {self.type}"


SMALL_FILES = tuple(File(SMALL, type) for type in ("bf16", "Q8_0", "Q4_0"))
LARGE_FILE = File(LARGE, "Q4_K_M")
FILES = (*SMALL_FILES, LARGE_FILE)
DENSE_FILES = (*SMALL_FILES, File(LARGE, "Q8_0"), LARGE_FILE)
MIXTURE_FILES = tuple(File(MIXTURE, type) for type in ("bf16", "Q8_0", "Q4_K_M"))
COMPACT_FILES = tuple(File(LARGE, type) for type in ("IQ4_XS", "Q3_K_M"))
ONE_TYPE_FILES = tuple(
    File(LARGE, type, is_random=True)
    for type in ("Q5_1", "Q4_1", "IQ4_NL", "NVFP4", "IQ3_S", "IQ3_XXS", "Q2_K", "IQ2_XXS")
)
HYBRID_FILE = File(HYBRID, "Q4_K_M")


def count_hybrid_layers() -> int:
    """Layers come in fours, of which one has attention. The real model has 40."""
    room = 0.9 * psutil.virtual_memory().total / HYBRID_SERVERS - HYBRID_ENDS_BYTES
    return 4 * min(max(int(room / HYBRID_FOUR_LAYERS_BYTES), 1), 10)


@dataclass(frozen=True)
class Model:
    """The sizes that decide a model's cost.

    Only the weights that one token meets are counted: its own experts, and the embedding only if
    it is the LM head too.
    """

    vocab_size: int
    weight_bytes: int
    num_weights: int
    num_head_weights: int
    query_width: int  # summed over the layers
    kv_bytes_per_token: int


@functools.cache
def read_model(file: File) -> Model:
    reader = GGUFReader(make_gguf(file))
    architecture, tensors = reader.fields["general.architecture"].contents(), reader.tensors

    def read_key(key: str) -> int:
        return int(field.contents()) if (field := reader.get_field(f"{architecture}.{key}")) else 1

    def active(tensor: ReaderTensor, size: int) -> int:
        if "_exps" in tensor.name:
            return size * read_key("expert_used_count") // read_key("expert_count")
        return 0 if tensor is embedding and is_untied else size

    def sum_sizes(module: str, axis: int) -> int:
        return sum(int(t.shape[axis]) for t in tensors if t.name.endswith(f".{module}.weight"))

    (embedding,) = (tensor for tensor in tensors if tensor.name == "token_embd.weight")
    is_untied = any(tensor.name == "output.weight" for tensor in tensors)
    return Model(
        vocab_size=int(embedding.shape[1]),
        weight_bytes=sum(active(tensor, tensor.n_bytes) for tensor in tensors),
        num_weights=sum(active(tensor, tensor.n_elements) for tensor in tensors),
        num_head_weights=embedding.n_elements,
        query_width=sum_sizes("attn_output", axis=0),
        kv_bytes_per_token=2 * sum_sizes("attn_k", axis=1) * KV_BYTES,
    )


def make_gguf(file: File) -> Path:
    hollow = ["hollow"] * file.is_hollow
    layers = [str(count_hybrid_layers())] * (file.model_id == HYBRID)
    name = "-".join(
        [Path(file.model_id).name, *hollow, *layers, *["random"] * file.is_random, file.type]
    )
    path = CACHE / "gguf" / f"{name}.gguf"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial")
        if layers:
            quantizer = build_peer() / "llama-quantize"
            run(sys.executable, HERE / "random_hybrid.py", *layers, file.type, quantizer, partial)
        elif file.is_random:
            source = make_gguf(File(file.model_id, "bf16"))
            run(
                sys.executable, HERE / "random_blocks.py", source, RANDOM_LAYERS, file.type, partial
            )
        elif file.type == "bf16":
            # In a process of its own, which keeps torch and its threads out of the timing client.
            run(sys.executable, HERE / "hf_to_gguf.py", file.model_id, partial, *hollow)
        else:
            source = make_gguf(replace(file, type="bf16"))
            run(build_peer() / "llama-quantize", source, partial, file.type)
        partial.rename(path)
    return path


@functools.cache
def build_peer() -> Path:
    """Compile llama.cpp for this processor, and return the folder of its programs."""
    folder = subprocess.check_output([HERE / "build_llama_cpp.sh", CACHE / "llama.cpp"], text=True)
    return Path(folder.strip())


def run(*command: object) -> str:
    """Run a program, and return what it wrote to stdout and stderr."""
    words = [str(word) for word in command]
    done = subprocess.run(
        words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    )
    if done.returncode:
        raise BenchmarkError(f"$ {' '.join(words)}\n{done.stdout[-2000:]}")
    return done.stdout
