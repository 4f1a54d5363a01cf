"""Folders laid out as Phi, Granite and Ministral publish theirs, against AutoTokenizer."""

import json

import pytest
import tokenizers
from transformers import AutoTokenizer

from llama_serve.errors import FatalError
from llama_serve.text.chat.messages import Message
from llama_serve.text.load import read_model_text
from tests.support import text_folders
from tests.support.text_folders import chat_prompt, write_folder

MESSAGES = [
    Message("system", " Be brief.\n"),
    Message("user", "What is 12 + 345?"),
    Message("assistant", "\n357 🦙 "),
    Message("user", "And:\n\n    x = 1"),
]
PHI_TOKENS = ["<|endoftext|>", "<|assistant|>", "<|system|>", "<|end|>", "<|user|>"]
PHI_TEMPLATE = (
    "{% for m in messages %}{{ '<|' + m.role + '|>\n' + m.content + '<|end|>\n' }}{% endfor %}"
    "{{ '<|assistant|>\n' }}"
)


def added(names, first_id, **flags):
    token = {"lstrip": False, "rstrip": False, "normalized": False, "special": True}
    return {str(id_): token | flags | {"content": n} for id_, n in enumerate(names, first_id)}


def phi3(tokenizer_file, **changes):
    """The config adds tokens that absorb the white space after them, and switches BOS off."""
    config = {
        "tokenizer_class": "LlamaTokenizer",
        "added_tokens_decoder": added(PHI_TOKENS, 700, rstrip=True),
        "add_bos_token": False,
        "legacy": False,
        "bos_token": "<s>",
        "eos_token": "<|endoftext|>",
        "chat_template": PHI_TEMPLATE,
    }
    return tokenizer_file | {
        "config.json": {"model_type": "phi3", "vocab_size": 768, "eos_token_id": 700},
        "tokenizer_config.json": config | changes,
    }


def sentencepiece_json():
    text = text_folders.sentencepiece_style_json()
    return {"tokenizer.json": text.replace('"normalized":true', '"normalized":false')}


def sentencepiece_model():
    return {"tokenizer.model": text_folders.sentencepiece_model()}


def byte_level(model_config, markers, template, eos_token):
    tokenizer = tokenizers.Tokenizer.from_file(str(text_folders.smollm_folder() / "tokenizer.json"))
    tokenizer.add_special_tokens(markers)
    return {
        "config.json": model_config,
        "tokenizer.json": tokenizer.to_str(),
        "tokenizer_config.json": {"tokenizer_class": "GPT2Tokenizer", "eos_token": eos_token},
        "chat_template.jinja": template,
    }


def granite():
    turn = "<|start_of_role|>{{ m.role }}<|end_of_role|>{{ m.content }}<|end_of_text|>\n"
    markers = ["<|start_of_role|>", "<|end_of_role|>", "<|end_of_text|>"]
    template = "{% for m in messages %}" + turn + "{% endfor %}"
    return byte_level({"model_type": "granite"}, markers, template, "<|endoftext|>")


def mistral3():
    template = "<s>{% for m in messages %}[INST]{{ m.content }}[/INST]{{ eos_token }}{% endfor %}"
    config = {"model_type": "mistral3", "text_config": {"model_type": "ministral3"}}
    return byte_level(config, ["<s>", "</s>", "[INST]", "[/INST]"], template, "</s>")


FOLDERS = {
    "phi3": (lambda: phi3(sentencepiece_json()), "<|end|>"),
    "phi3_sentencepiece": (lambda: phi3(sentencepiece_model()), "<|end|>"),
    "phi3_legacy": (lambda: phi3(sentencepiece_model(), legacy=True), "<|end|>"),
    "phi4_mini": (
        lambda: byte_level({"model_type": "phi3"}, PHI_TOKENS, PHI_TEMPLATE, "<|endoftext|>"),
        "<|end|>",
    ),
    "granite": (granite, "<|end_of_text|>"),
    "mistral3": (mistral3, "</s>"),
}


@pytest.mark.parametrize("name", FOLDERS)
def test_ids_equal_transformers_and_a_turn_ends_the_reply(tmp_path, name):
    files, end_of_turn = FOLDERS[name]
    text = read_model_text(write_folder(tmp_path, files()))
    reference = AutoTokenizer.from_pretrained(tmp_path)
    turns = [{"role": message.role, "content": message.content} for message in MESSAGES]
    expected = reference.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
    assert chat_prompt(text.prompts, MESSAGES).tokens == expected
    for prompt in (*text_folders.TEXTS, f"a {end_of_turn} b"):
        assert text.prompts.from_raw_text(prompt).tokens == reference(prompt)["input_ids"]
    assert reference.convert_tokens_to_ids(end_of_turn) in text.end_ids


def test_the_older_files_name_added_and_special_tokens(tmp_path):
    files = phi3(sentencepiece_model(), added_tokens_decoder={}) | {
        "added_tokens.json": {name: id_ for id_, name in enumerate(PHI_TOKENS, 700)},
        "special_tokens_map.json": {"eos_token": "<|end|>"},
        "chat_template.jinja": "<|user|>{{ eos_token }}",
    }
    prompts = read_model_text(write_folder(tmp_path, files)).prompts
    assert chat_prompt(prompts, MESSAGES).tokens == [704, 703]


def test_a_llama_folder_keeps_the_bos_that_only_its_config_asks_for(tmp_path):
    files = granite() | {
        "config.json": {"model_type": "llama"},
        "tokenizer_config.json": {"add_bos_token": True, "bos_token": "<|im_start|>"},
    }
    assert read_model_text(write_folder(tmp_path, files)).prompts.from_raw_text("a").tokens[0] == 1


def test_end_ids_and_vocab_size_are_found_under_text_config(tmp_path):
    def read(**text_config):
        config = {"model_type": "mistral3", "text_config": text_config}
        files = sentencepiece_model() | {"config.json": json.dumps(config)}
        return read_model_text(write_folder(tmp_path, files))

    assert read(eos_token_id=[11, 12], vocab_size=700).end_ids == {2, 11, 12}
    with pytest.raises(FatalError, match=r"another model's.* 700 .* 512"):
        read(vocab_size=512)


def test_the_end_of_a_harmony_channel_does_not_end_the_reply(tmp_path):
    files = byte_level({"model_type": "gpt_oss"}, ["<|end|>", "<|return|>"], "a", "<|return|>")
    text = read_model_text(write_folder(tmp_path, files))
    assert text.tokenizer.markers["<|return|>"] in text.end_ids
    assert text.tokenizer.markers["<|end|>"] not in text.end_ids
