"""What a race needs on disk: the models, their GGUF twins and the peer. Made on first use."""

import functools
import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import snapshot_download

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MEDIUM = "HuggingFaceTB/SmolLM2-360M-Instruct"
BF16_BYTES = 2

HERE = Path(__file__).parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "llama_serve"


@dataclass(frozen=True)
class Model:
    """The sizes that decide a model's cost. Its head is tied to its embedding."""

    id: str
    vocab_size: int
    num_weights: int
    num_head_weights: int
    query_width: int  # summed over the layers
    kv_bytes_per_token: int

    @property
    def weight_bytes(self) -> int:
        return self.num_weights * BF16_BYTES


@functools.cache
def fetch_model(model_id: str) -> Model:
    folder = Path(snapshot_download(model_id, allow_patterns=["*.json", "*.safetensors"]))
    config = json.loads((folder / "config.json").read_text())
    query_width = config["num_hidden_layers"] * config["hidden_size"]
    kv_width = query_width * config["num_key_value_heads"] // config["num_attention_heads"]
    return Model(
        id=model_id,
        vocab_size=config["vocab_size"],
        num_weights=sum(file.stat().st_size for file in folder.glob("*.safetensors")) // BF16_BYTES,
        num_head_weights=config["vocab_size"] * config["hidden_size"],
        query_width=query_width,
        kv_bytes_per_token=2 * kv_width * BF16_BYTES,
    )


def make_gguf(model_id: str) -> Path:
    path = CACHE / "gguf" / f"{Path(model_id).name}-bf16.gguf"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial")
        # In a process of its own, which keeps torch and its threads out of the timing client.
        subprocess.run([sys.executable, HERE / "hf_to_gguf.py", model_id, partial], check=True)
        partial.rename(path)
    return path


@functools.cache
def build_peer() -> Path:
    """The path of llama-server, compiled for this processor."""
    folder = subprocess.check_output([HERE / "build_llama_cpp.sh", CACHE / "llama.cpp"], text=True)
    return Path(folder.strip()) / "llama-server"
