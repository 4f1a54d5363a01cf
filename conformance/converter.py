"""Check every family's GGUF mapping against files that llama.cpp's own converter wrote.

Each tiny random variant is saved by transformers and converted in fp32. Our log-probabilities from
that file are compared with transformers' from the folder, and with llama-server's from the file.
"""

import argparse
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import httpx
import torch
import transformers
from msgspec import structs
from torch import Tensor

from benchmarks import BenchmarkError, assets, client
from benchmarks.servers import serve
from llama_serve.backends.reference import ReferenceBackend
from llama_serve.backends.specs import GELU_TANH, SILU, Activation
from llama_serve.errors import FatalError
from llama_serve.layers.decoder import Decoder
from llama_serve.models import llama
from llama_serve.models.registry import FAMILIES, open_model
from tests.models.on_ranks import TEXT
from tests.support import drive, models, tiny_gguf

TOLERANCE = 1e-3
NUM_TOP_LOGPROBS = 20
# llama.cpp's converter lacks MinistralForCausalLM, and its Qwen3 has no output projection bias.
NOT_IN_LLAMA_CPP: tuple[str, ...] = ("ministral", "qwen3-biased")
# Of Qwen4's classes, it has only the Exp ones.
NOT_IN_LLAMA_CPP += ("qwen4", "qwen4_text", "qwen4_moe", "qwen4_moe_text")
# It knows SmolVLM's text half by a class name that only the published configs give.
NOT_IN_LLAMA_CPP += ("idefics3", "smolvlm")
# The tiny models have a SentencePiece vocabulary, and many of the converter's classes take only a
# BPE that they know by its hash. Only token ids are sent, so any vocabulary will do.
CONVERT = """
import sys
sys.path.insert(0, sys.argv.pop(1))
import convert_hf_to_gguf
from conversion.base import TextModel
from conversion.gemma import Gemma4Model
from conversion.muse_glimmer import MuseGlimmerModel
from conversion.qwen import Qwen3NextModel
from conversion.qwen4exp import Qwen4ExpTextModel
Qwen3NextModel.no_mtp = True  # as with --no-mtp, which the other families' classes refuse
TextModel._set_vocab_gpt2 = TextModel._set_vocab_glm = TextModel._set_vocab_sentencepiece
Gemma4Model.set_vocab = MuseGlimmerModel.set_vocab = TextModel._set_vocab_sentencepiece

# Recent transformers renames Qwen4's sparse layers, which the converter would write as dense.
def set_gguf_parameters(self, original=Qwen4ExpTextModel.set_gguf_parameters):
    types = self.hparams["layer_types"]
    types[:] = [kind if kind == "linear_attention" else "full_attention" for kind in types]
    original(self)
Qwen4ExpTextModel.set_gguf_parameters = set_gguf_parameters
convert_hf_to_gguf.main()
"""


@dataclass(frozen=True)
class Peer:
    program: str
    path: Path

    def command(self) -> list[str]:
        flags = "-t 1 -np 1 -c 256 -fa off -ctk f32 -ctv f32 --no-jinja"
        # Without this key, llama.cpp knows GLM-4.7-Flash's sigmoid router only by the real sizes.
        flags += " --override-kv deepseek2.expert_gating_func=int:2"
        return [self.program, "-m", str(self.path), *flags.split()]


class TableGelu(ReferenceBackend):
    """Rounds GELU's input and output to fp16, as the table in llama.cpp's CPU code does."""

    def act_and_mul(
        self, gate: Tensor, activation: Activation = SILU, up: Tensor | None = None
    ) -> Tensor:
        if activation != GELU_TANH:
            return super().act_and_mul(gate, activation, up)
        gate, up = gate.chunk(2, dim=1) if up is None else (gate, up)
        rounded = super().act_and_mul(gate.half(), activation, torch.ones_like(up)).half()
        return torch.where(gate >= 10, gate, rounded) * up


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m conformance.converter", description=__doc__)
    parser.add_argument("source", type=Path, help="a checkout of llama.cpp")
    parser.add_argument("names", nargs="*", help="parts of variants' names; by default all")
    parser.add_argument("--llama-server", help="the program; by default the benchmarks' own build")
    arguments = parser.parse_args()
    skipped = {*NOT_IN_LLAMA_CPP, *(name for family in FAMILIES for name in family.not_in_gguf)}
    every = [name for name in (*models.VARIANTS, *models.WRAPPED) if name not in skipped]
    if unknown := [part for part in arguments.names if not any(part in name for name in every)]:
        parser.error(f"no variant matches {unknown[0]}; there are {', '.join(every)}")
    chosen = [name for name in every if any(part in name for part in arguments.names or [""])]
    program = arguments.llama_server or str(assets.build_peer() / "llama-server")
    transformers.logging.disable_progress_bar()
    print(f"{'largest difference from':24}{'transformers':>14}{'llama-server':>14}")
    num_failed = 0
    for name in chosen:
        with tempfile.TemporaryDirectory() as folder:
            try:
                error, peer_error = compare(name, Path(folder), arguments.source, program)
            except (BenchmarkError, FatalError) as failure:
                print(f"{name:24}FAILED: {failure}")
                num_failed += 1
                continue
        is_wrong = not (error <= TOLERANCE and peer_error <= TOLERANCE)
        print(f"{name:24}{error:14.1e}{peer_error:14.1e}{'  WRONG' * is_wrong}", flush=True)
        num_failed += is_wrong
    return int(num_failed > 0)


@torch.inference_mode()
def compare(name: str, folder: Path, source: Path, program: str) -> tuple[float, float]:
    """Return our largest differences in log-probability from transformers and from llama-server.

    Sliding windows are turned off in the families where llama-server applies none.
    """
    inner = models.WRAPPED.get(name, name)
    mapping = models.VARIANTS[inner].gguf or llama.FAMILY.gguf
    if mapping.architecture == "phi3":  # Its files state a window, which llama.cpp ignores.
        mapping = llama.FAMILY.gguf
    changes = tiny_gguf.drop_window(inner, mapping)
    if mapping.architecture == "qwen4exp":
        # llama.cpp needs n-gram embeddings of the model's width, and indexer heads of at least 32.
        width = models.VARIANTS[inner].tiny_values(inner)["hidden_size"]
        changes |= {"ple_embed_dim": width, "indexer_head_dim": 32}
    dense, file = models.write_tiny(name, folder / "dense", **changes), folder / "model.gguf"
    assets.run(sys.executable, "-c", CONVERT, source, dense, "--outtype", "f32", "--outfile", file)

    ours = drive.all_logits(drive.load(file, "reference"), TEXT).log_softmax(dim=1)
    expected = models.oracle_logits(dense, tuple(TEXT)).log_softmax(dim=1)
    tokens, logprobs = ask_peer(Peer(program, file))
    imitated = drive.all_logits(load_as_llama_cpp(file), TEXT)[-1].log_softmax(dim=0)
    return (ours - expected).abs().max().item(), (imitated[tokens] - logprobs).abs().max().item()


def load_as_llama_cpp(file: Path) -> Decoder:
    """Load a file with llama.cpp's departures from transformers, so that they hide no others."""
    source = open_model(file)
    rope = source.config.rope_parameters | {"truncate": True}  # as it does even to gpt-oss's YaRN
    if rope.get("rope_type") == "yarn":
        source = replace(source, config=structs.replace(source.config, rope_parameters=rope))
    return Decoder(source, TableGelu(drive.ALONE, torch.float32))


def ask_peer(peer: Peer) -> tuple[list[int], Tensor]:
    """Return llama-server's likeliest tokens after TEXT, and their log-probabilities."""
    body = {"prompt": TEXT, "n_predict": 1, "n_probs": NUM_TOP_LOGPROBS, "temperature": 0}
    body["grammar"] = 'root ::= "a"'  # A reply that ends inside a character would list none.
    with serve(peer) as running:
        reply = httpx.post(f"http://{client.HOST}:{running.port}/completion", json=body, timeout=60)
    top = reply.raise_for_status().json()["completion_probabilities"][0]["top_logprobs"]
    return [entry["id"] for entry in top], torch.tensor([entry["logprob"] for entry in top])


if __name__ == "__main__":
    sys.exit(main())
