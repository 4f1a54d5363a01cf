"""GGUF files without weights, written by the gguf package as llama.cpp's converter would."""

import json
from functools import cache

import gguf
import sentencepiece
from gguf import TokenType
from tokenizers.pre_tokenizers import ByteLevel

from tests.support import text_folders


def write(path, vocabulary, others=None):
    """The keys of `vocabulary` lack their "tokenizer.ggml."; None leaves a key out."""
    metadata = {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()}
    writer = gguf.GGUFWriter(path, "llama")
    for key, value in (metadata | (others or {})).items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def from_json(text, pre):
    spec = json.loads(text)
    added = {token["id"]: token for token in spec["added_tokens"]}
    ids = spec["model"]["vocab"] | {token["content"]: id_ for id_, token in added.items()}
    kinds = [TokenType.NORMAL] * len(ids)
    for id_, token in added.items():
        kinds[id_] = TokenType.CONTROL if token["special"] else TokenType.USER_DEFINED
    return {
        "model": "gpt2",
        "pre": pre,
        "tokens": sorted(ids, key=ids.get),
        "token_type": list(map(int, kinds)),
        "merges": [m if isinstance(m, str) else " ".join(m) for m in spec["model"]["merges"]],
    }


@cache
def smollm():
    vocabulary = from_json((text_folders.smollm_folder() / "tokenizer.json").read_bytes(), "smollm")
    return vocabulary | {"bos_token_id": 1, "eos_token_id": 2}


def from_sentencepiece(model):
    source = sentencepiece.SentencePieceProcessor(model_proto=model)
    ids = range(source.get_piece_size())
    tests = {
        TokenType.UNKNOWN: source.is_unknown,
        TokenType.CONTROL: source.is_control,
        TokenType.BYTE: source.is_byte,
    }
    kinds = (next((k for k, has in tests.items() if has(id_)), TokenType.NORMAL) for id_ in ids)
    return {
        "model": "llama",
        "tokens": list(map(source.id_to_piece, ids)),
        "scores": list(map(source.get_score, ids)),
        "token_type": list(map(int, kinds)),
    }


def tiny_sentencepiece():
    """Tokens of every kind. The earlier a piece, the sooner it is merged."""
    kinds = {
        "<unk>": TokenType.UNKNOWN,
        **dict.fromkeys(["<s>", "</s>", "[INST]"], TokenType.CONTROL),
        **dict.fromkeys(["<think>", "<|user|>"], TokenType.USER_DEFINED),
        "bb": TokenType.UNUSED,
        **dict.fromkeys(["ab", "▁a", "▁▁", "▁", "a", "b"], TokenType.NORMAL),
        **dict.fromkeys((f"<0x{byte:02X}>" for byte in range(256)), TokenType.BYTE),
    }
    return {
        "model": "llama",
        "tokens": list(kinds),
        "scores": [-float(id_) for id_ in range(len(kinds))],
        "token_type": list(map(int, kinds.values())),
    }


def byte_level(pre, words, merges, control=("<|bos|>", "<|eos|>")):
    tokens = [*control, *sorted(ByteLevel.alphabet()), *words]
    kinds = [TokenType.CONTROL if token in control else TokenType.NORMAL for token in tokens]
    vocabulary = {"model": "gpt2", "pre": pre, "tokens": tokens, "merges": merges}
    return vocabulary | {"token_type": list(map(int, kinds)), "bos_token_id": 0, "eos_token_id": 1}


def gemma4():
    """Gemma 4's kinds of token. The earlier a word, the sooner it is merged."""
    words = ["\n\n", "▁▁", "ab", "▁a", "▁ab", "bé", "b▁", "a\n", "</", "s>", "</s>", "ba", "bab"]
    kinds = {
        **dict.fromkeys(["<pad>", "<eos>", "<bos>", "<|turn>", "<turn|>"], TokenType.CONTROL),
        **dict.fromkeys(["<|channel>", "<|tool_response>", '<|"|>'], TokenType.USER_DEFINED),
        **dict.fromkeys((f"<0x{byte:02X}>" for byte in range(256)), TokenType.BYTE),
        **dict.fromkeys([*words, "\n" * 5, *"\n▁abé</s>"], TokenType.NORMAL),
    }
    cuts = [(word[:cut], word[cut:]) for word in words for cut in range(1, len(word))]
    return {
        "model": "gemma4",
        "tokens": list(kinds),
        "token_type": list(map(int, kinds.values())),
        "merges": [" ".join(halves) for halves in cuts if kinds.keys() >= set(halves)],
        "bos_token_id": 2,
        "eos_token_id": 1,
        "add_space_prefix": False,
        "add_bos_token": False,  # as in early files
    }


def gemma3():
    """The converter makes user-defined tokens of HTML tags and of runs of white space."""
    control = ["<pad>", "<eos>", "<bos>", "<unk>", "<start_of_turn>", "<end_of_turn>"]
    kinds = {
        **dict.fromkeys(control, TokenType.CONTROL),
        **dict.fromkeys(["\n", "\n\n", "  ", "   ", "<s>", "</s>"], TokenType.USER_DEFINED),
        **dict.fromkeys((f"<0x{byte:02X}>" for byte in range(256)), TokenType.BYTE),
        **dict.fromkeys(["ab", "▁a", "▁", "a", "b"], TokenType.NORMAL),
    }
    return {
        "model": "llama",
        "tokens": list(kinds),
        "scores": [-float(id_) for id_ in range(len(kinds))],
        "token_type": list(map(int, kinds.values())),
        "bos_token_id": 2,
        "eos_token_id": 1,
        "unknown_token_id": 3,
        "add_space_prefix": False,
    }


def with_markers(pre, markers, **roles):
    """A byte-level vocabulary. `roles` has the markers that the file declares, such as its eot."""
    vocabulary = byte_level(pre, ["ab"], ["a b"], markers.split())
    ids = {f"{role}_token_id": markers.split().index(marker) for role, marker in roles.items()}
    return vocabulary | ids


# Each family's markers, with the roles that llama.cpp's converter gives them.
FAMILIES = {
    "gemma3": gemma3(),
    "gemma4": gemma4(),
    "gpt-oss": with_markers(
        "gpt-4o",
        "<|startoftext|> <|return|> <|endoftext|> <|constrain|> <|channel|> <|start|> <|end|> "
        "<|message|> <|call|>",
    ),
    "glm": with_markers(
        "glm4",
        "[gMASK] <|endoftext|> <sop> <|system|> <|user|> <|assistant|> <|observation|>",
        eot="<|user|>",
        eom="<|observation|>",
    ),
    "muse": with_markers(
        "llama4",
        "<|begin_of_text|> <|end_of_text|> <|start|> <|message|> <|eom|> <|eot|>",
        eot="<|eot|>",
    ),
}


@cache
def every_stretch_of(text, max_bytes=24):
    """Whatever words the text is cut into, each becomes one token."""
    [(spelled, _)] = ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str(text)
    sizes = range(2, max_bytes + 1)
    words = sorted({spelled[at : at + n] for n in sizes for at in range(len(spelled) - n + 1)})
    merges = [f"{word[:cut]} {word[cut:]}" for word in words for cut in range(1, len(word))]
    return byte_level(None, words, merges)
