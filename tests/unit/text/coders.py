"""Folders of tiny vocabularies that carry the infill markers of each family of code models."""

import io
from functools import cache

import sentencepiece
import tokenizers

from tests.support import text_folders

CODE_LLAMA = ["▁<PRE>", "▁<SUF>", "▁<MID>", "▁<EOT>"]
QWEN = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|fim_pad|>"]
QWEN += ["<|repo_name|>", "<|file_sep|>", "<|endoftext|>"]
STARCODER = ["<fim_prefix>", "<fim_suffix>", "<fim_middle>", "<file_sep>", "<|endoftext|>"]
DEEPSEEK = ["<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>", "<|EOT|>"]


@cache
def sentencepiece_model(user_defined=(), control=()):
    """Like Meta's and Mistral's, it has a piece for the ☺ that their infill code counts on."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(text_folders.CORPUS),
        model_writer=model,
        model_type="bpe",
        vocab_size=700,
        byte_fallback=True,
        character_coverage=1.0,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        user_defined_symbols=["☺", *user_defined],
        control_symbols=list(control),
        num_threads=1,
        minloglevel=2,
    )
    return model.getvalue()


def code_llama_model():
    return sentencepiece_model(tuple(CODE_LLAMA))


def code_llama_json(declared, metaspace):
    """The same vocabulary, in the older or the newer pipeline of Hugging Face's files."""
    source = sentencepiece.SentencePieceProcessor(model_proto=code_llama_model())
    vocab = {source.id_to_piece(id_): id_ for id_ in range(source.get_piece_size())}
    merges = [
        (piece[:cut], piece[cut:])
        for piece in vocab
        for cut in range(1, len(piece))
        if piece[:cut] in vocab and piece[cut:] in vocab
    ]
    # In the real vocabulary, merges lead to the markers.
    for length in range(2, len("▁<EOT>") + 1):
        piece = "▁<EOT>"[-length:]
        vocab.setdefault(piece, len(vocab))
        merges.insert(0, (piece[0], piece[1:]))
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, merges, byte_fallback=True))
    normalizers = tokenizers.normalizers
    if metaspace:
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace("▁", "first", split=False)
    else:
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.normalizer = normalizers.Sequence(steps)
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>", *(CODE_LLAMA if declared else [])])
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", 1)]
    )
    return tokenizer.to_str()


def byte_level_json(markers, special):
    """Qwen's and DeepSeek's files do not call their infill markers special."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=500, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(text_folders.CORPUS, trainer)
    (tokenizer.add_special_tokens if special else tokenizer.add_tokens)(markers)
    return tokenizer.to_str()


FILES = {
    "codellama": lambda: {"params.json": {}, "tokenizer.model": code_llama_model()},
    "codellama-hf": lambda: {"tokenizer.json": code_llama_json(declared=True, metaspace=True)},
    "codellama-hf-old": lambda: {"tokenizer.json": code_llama_json(False, False)},
    "qwen": lambda: {"tokenizer.json": byte_level_json(QWEN, special=False)},
    "starcoder": lambda: {"tokenizer.json": byte_level_json(STARCODER, special=True)},
    "deepseek": lambda: {"tokenizer.json": byte_level_json(DEEPSEEK, special=False)},
    "codestral": lambda: {
        "tokenizer.model": sentencepiece_model(control=("[PREFIX]", "[MIDDLE]", "[SUFFIX]"))
    },
}


def write_coder(name, folder):
    return text_folders.write_folder(folder / name, FILES[name]())
