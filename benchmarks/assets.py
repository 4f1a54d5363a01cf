"""Builds the GGUF files and llama.cpp's programs for the benchmarks, on first use."""

import functools
import json
import os
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from gguf import GGUFReader, ReaderTensor
from huggingface_hub import hf_hub_download

from benchmarks import BenchmarkError

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MEDIUM = "HuggingFaceTB/SmolLM2-360M-Instruct"
LARGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
MIXTURE = "ibm-granite/granite-3.1-1b-a400m-instruct"
KV_BYTES = 2

HERE = Path(__file__).parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "llama_serve"


@dataclass(frozen=True)
class File:
    """A GGUF file, which both servers run."""

    model_id: str
    type: str  # bf16, or a name that llama-quantize knows
    is_hollow: bool = False  # the same vocabulary and layers, with almost no weights

    def __str__(self) -> str:
        size = "1B-A400M" if self.model_id == MIXTURE else self.model_id.split("-")[1]
        return f"{size} {self.type}"


SMALL_FILES = tuple(File(SMALL, type) for type in ("bf16", "Q8_0", "Q4_0"))
LARGE_FILE = File(LARGE, "Q4_K_M")
FILES = (*SMALL_FILES, LARGE_FILE)
MIXTURE_FILES = tuple(File(MIXTURE, type) for type in ("bf16", "Q8_0", "Q4_K_M"))


@dataclass(frozen=True)
class Model:
    """The sizes that decide a model's cost. These models tie the LM head to the embedding.

    Of a mixture of experts, only the weights that one token meets are counted.
    """

    vocab_size: int
    weight_bytes: int  # the file without its header
    num_weights: int
    num_head_weights: int
    query_width: int  # summed over the layers
    kv_bytes_per_token: int


@functools.cache
def read_model(file: File) -> Model:
    config = json.loads(Path(hf_hub_download(file.model_id, "config.json")).read_text())
    query_width = config["num_hidden_layers"] * config["hidden_size"]
    kv_width = query_width * config["num_key_value_heads"] // config["num_attention_heads"]
    tensors = GGUFReader(make_gguf(file)).tensors
    used, count = config.get("num_experts_per_tok", 1), config.get("num_local_experts", 1)

    def active(tensor: ReaderTensor, size: int) -> int:
        return size * used // count if "_exps" in tensor.name else size

    return Model(
        vocab_size=config["vocab_size"],
        weight_bytes=sum(active(tensor, tensor.n_bytes) for tensor in tensors),
        num_weights=sum(active(tensor, tensor.n_elements) for tensor in tensors),
        num_head_weights=config["vocab_size"] * config["hidden_size"],
        query_width=query_width,
        kv_bytes_per_token=2 * kv_width * KV_BYTES,
    )


def make_gguf(file: File) -> Path:
    hollow = ["hollow"] * file.is_hollow
    path = CACHE / "gguf" / f"{'-'.join([Path(file.model_id).name, *hollow, file.type])}.gguf"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial")
        if file.type == "bf16":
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
