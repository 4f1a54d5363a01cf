"""Compare the tokenizers that we build from GGUF files with llama-server's, on fuzzed text.

Each vocabulary is put in a model of one tiny layer, which llama-server loads. With no files, every
known pre-tokenizer is tried on a vocabulary in which any two bytes merge, so a wrong split shows.

A file with NAME.inp and NAME.out beside it, as llama.cpp's models/ggml-vocab-*.gguf have, must also
pass those test vectors. Gemma 2 and 3 differ on purpose in one token: `</s>`, their HTML tag, is a
control token that ends a reply only in llama.cpp.
"""

import argparse
import random
import re
import sys
import tempfile
import unicodedata
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, pairwise, product
from pathlib import Path
from typing import Any

import gguf
import httpx
import numpy as np

from benchmarks import assets, client
from benchmarks.servers import serve
from llama_serve.files.gguf_header import read_header
from llama_serve.text.load import ModelText, read_model_text
from llama_serve.text.tokenizers.files import BYTE_ALPHABET
from llama_serve.text.tokenizers.gguf_splitters import SPLITTERS

WIDTH = 32
BATCH_SIZE = 50
MAX_SHOWN = 3  # differences of one kind
VECTOR_SEPARATOR = "\n__ggml_vocab_test__\n"
SOURCE = Path(argparse.__file__).read_text()
WORDS = (
    *(" ", "  ", "    ", " " * 19, "\t", "\n", "\n\n", "\r\n", " \n ", "\u00a0", "\u3000", "\x85"),
    *("the", " the", "I'm", "we'VE", "'LL", "'s", "'\u017f", "camelCase", "HTTPServer", "ÉcoleÉté"),
    *("7", "42", "1234567", "3.14", "½", "٣٤٥", "Ⅷ", "...", "!?", "//", "$+<=>^~|`", "—", "。"),
    *("日本語", "中文字", "한국어", "カタカナ", "Привет", "ελληνικά", "مرحبا", "नमस्ते", "สวัสดี"),
    *("🦙", "👩‍👩‍👧", "🇳🇴", "❤️", "e\u0301", "\u0323\u0308", "ﬁ", "▁", "Ġ", "<0x0A>", "<", ">"),
    *("\0", "\x01", "\x1b[0m", "\x1c", "\x7f", "\u200b", "\u2028", "\ufeff", "\ufffd"),
)
# Libraries disagree about characters that are newer than their tables; these are all older.
CHARACTERS = [
    chr(code) for code in range(0x20000) if unicodedata.ucd_3_2_0.category(chr(code))[0] != "C"
]


@dataclass(frozen=True)
class Peer:
    program: str
    path: Path

    def command(self) -> list[str]:
        return [self.program, "-m", str(self.path), "-t", "1", "-lv", "4", "--no-jinja"]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m conformance.tokens", description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="GGUF models, or bare vocabularies")
    parser.add_argument("--llama-server", help="its path; default: the benchmarks' build")
    parser.add_argument("--texts", type=int, default=3000, help="per vocabulary")
    flags = parser.parse_args()
    program = flags.llama_server or str(assets.build_peer() / "llama-server")
    num_differences = sum(map(check_vectors, flags.files))
    with tempfile.TemporaryDirectory() as folder:
        peer = Peer(program, Path(folder, "model.gguf"))
        for name, metadata, num_texts in vocabularies(flags.files, flags.texts):
            write_model(peer.path, metadata)
            wrong = compare(peer, texts(metadata, num_texts))
            size = len(metadata["tokenizer.ggml.tokens"])
            print(f"{name}: {num_texts} texts, {size} pieces; differences: {dict(wrong) or 0}")
            num_differences += wrong.total()
    return bool(num_differences)


def check_vectors(path: Path) -> int:
    """Return how many of llama.cpp's test vectors for this vocabulary fail, if it has any."""
    inputs, outputs = Path(f"{path}.inp"), Path(f"{path}.out")
    if not inputs.exists():
        return 0
    samples = inputs.read_bytes().decode().removesuffix(VECTOR_SEPARATOR).split(VECTOR_SEPARATOR)
    tokenizer, num_failed = read_model_text(path).tokenizer, 0
    for text, line in zip(samples, outputs.read_text().splitlines(), strict=True):
        ours, theirs = tokenizer.encode_unparsed(text), list(map(int, line.split()))
        if ours != theirs:
            num_failed += 1
            print(f"  test vector {text!a}:\n    ours   {ours}\n    theirs {theirs}")
    print(f"{path.name}: {len(samples)} test vectors; failed: {num_failed}")
    return num_failed


def vocabularies(files: list[Path], num_texts: int) -> Iterator[tuple[str, dict[str, Any], int]]:
    for path in files:
        metadata = read_header(path).metadata
        kept = ("tokenizer.ggml.", "general.name")
        yield path.name, {k: v for k, v in metadata.items() if k.startswith(kept)}, num_texts
    if files:
        return
    # No text holds these two bytes, and llama-server's JSON garbles a piece that starts with one.
    possible = [spelling for spelling, byte in BYTE_ALPHABET.items() if byte not in (0xC0, 0xC1)]
    pairs = list(product(possible, repeat=2))
    random.Random(0).shuffle(pairs)
    tokens = ["<|bos|>", "<|eos|>", *BYTE_ALPHABET, *map("".join, pairs), "the", "Ġthe"]
    vocabulary = {
        "model": "gpt2",
        "tokens": tokens,
        "token_type": [gguf.TokenType.CONTROL.value] * 2 + [1] * (len(tokens) - 2),
        "merges": list(map(" ".join, pairs)),
        "bos_token_id": 0,
        "eos_token_id": 1,
    }
    for name, splitter in SPLITTERS.items():
        metadata = {f"tokenizer.ggml.{k}": v for k, v in (vocabulary | {"pre": name}).items()}
        is_alias = name != splitter.names.split()[0]
        yield name, metadata, num_texts // 10 if is_alias else num_texts


def write_model(path: Path, metadata: dict[str, Any]) -> None:
    writer = gguf.GGUFWriter(path, "llama")
    for key, value in metadata.items():
        is_id = type(value) is int
        kind = gguf.GGUFValueType.UINT32 if is_id else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, kind)
    writer.add_context_length(256)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(WIDTH)
    writer.add_block_count(1)
    writer.add_head_count(1)
    writer.add_layer_norm_rms_eps(1e-5)
    shapes = {"token_embd": (len(metadata["tokenizer.ggml.tokens"]), WIDTH)}
    shapes |= dict.fromkeys(("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"), (WIDTH,))
    for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
        shapes[f"blk.0.{name}"] = (WIDTH, WIDTH)
    for name, shape in shapes.items():
        writer.add_tensor(f"{name}.weight", np.zeros(shape, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def texts(metadata: dict[str, Any], count: int) -> Iterator[str]:
    rng = random.Random(0)
    tokens, kinds = metadata["tokenizer.ggml.tokens"], metadata["tokenizer.ggml.token_type"]
    whole = (gguf.TokenType.UNKNOWN, gguf.TokenType.CONTROL, gguf.TokenType.USER_DEFINED)
    specials = [token for token, kind in zip(tokens, kinds, strict=True) if kind in whole]
    specials += ["</s>", "<|im_end|>", " <PRE>", "<fim_prefix>"]

    def code() -> str:
        start = rng.randrange(len(SOURCE))
        return SOURCE[start : start + rng.randrange(120)]

    makers = (
        code,
        lambda: rng.choice(WORDS),
        lambda: rng.choice(WORDS) * rng.randrange(1, 6),
        lambda: "".join(rng.choices(CHARACTERS[:95], k=3)),
        lambda: "".join(rng.choices(CHARACTERS[:6000], k=2)),
        lambda: rng.choice(CHARACTERS),
        lambda: rng.choice(specials)[: rng.choice((None, None, -1))],
    )
    for _ in range(count):
        chosen = rng.choices(makers, (1, 8, 2, 2, 2, 1, 1), k=rng.randrange(16))
        yield "".join(make() for make in chosen)


def compare(peer: Peer, samples: Iterator[str]) -> Counter[str]:
    wrong: Counter[str] = Counter()
    model = read_model_text(peer.path)
    with serve(peer) as running:
        running.log.seek(0)
        url = f"http://{client.HOST}:{running.port}"
        with httpx.Client(base_url=url, timeout=120, trust_env=False) as http:
            for kind, given, ours, theirs in answers(model, http, running.log.read(), samples):
                if ours != theirs:
                    wrong[kind] += 1
                    if wrong[kind] <= MAX_SHOWN:
                        print(f"  {kind} of {given!a}:\n    ours   {ours}\n    theirs {theirs}")
    return wrong


def answers(
    model: ModelText, http: httpx.Client, log: str, samples: Iterator[str]
) -> Iterator[tuple[str, object, object, object]]:
    """Yield each comparison: its kind, its input, our answer and llama-server's."""
    tokenizer = model.tokenizer

    def ask(path: str, **body: object) -> Any:
        (answer,) = http.post(path, json=body).raise_for_status().json().values()
        return answer

    def tokenize(batch: list[str], **options: bool) -> list[list[int]]:
        """Tokenize many texts in one request. llama-server echoes the -1 that separates them."""
        ids = ask("/tokenize", content=[part for text in batch for part in (text, -1)], **options)
        ends = [at for at, id_ in enumerate(ids) if id_ == -1]
        return [ids[start + 1 : stop] for start, stop in pairwise([-1, *ends])]

    # We also end a reply at some more tokens, such as the infill markers.
    ends = {int(id_) for id_ in re.findall(r"EOG token\s+= (\d+)", log)}
    yield "end ids", "the file", ends & model.end_ids, ends or "none in its log"
    for each in ask("/tokenize", content=list(range(tokenizer.size)), with_pieces=True):
        piece = each["piece"].encode() if isinstance(each["piece"], str) else bytes(each["piece"])
        yield "piece", each["id"], tokenizer.piece(each["id"]), piece
    while batch := list(islice(samples, BATCH_SIZE)):
        parsed = tokenize(batch)
        unparsed = tokenize(batch, parse_special=False, add_special=True)
        for index, text in enumerate(batch):
            yield "ids", text, tokenizer.encode(text), parsed[index]
            ours = tokenizer.encode_unparsed(text)
            ours = ours if index else tokenizer.with_bos(ours)
            yield "ids without parse_special", text, ours, unparsed[index]
        cut = [id_ for ids in parsed for id_ in ids[len(ids) % 3 :]]  # some inside a character
        yield "text", cut, tokenizer.decode(cut), ask("/detokenize", tokens=cut)


if __name__ == "__main__":
    sys.exit(main())
