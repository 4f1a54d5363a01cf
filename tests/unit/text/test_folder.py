"""What is read from a model's folder, and what is said about a bad one."""

from pathlib import Path

import pytest

from llama_serve.errors import FatalError
from llama_serve.text.chat.messages import Message
from llama_serve.text.load import read_model_text
from tests.support.text_folders import (
    chat_prompt,
    sentencepiece_model,
    sentencepiece_style_json,
    tiktoken_model,
    write_folder,
)


def read(folder, files):
    return read_model_text(write_folder(folder, {"tokenizer.model": sentencepiece_model()} | files))


def test_end_ids_are_gathered_from_every_file(tmp_path):
    files = {
        "config.json": {"eos_token_id": 10},
        "generation_config.json": {"eos_token_id": [11, 12]},
        "tokenizer_config.json": {
            "eos_token": "<end>",
            "added_tokens_decoder": {"700": {"content": "<end>"}, "701": {"content": "<|im_end|>"}},
        },
    }
    assert read(tmp_path, files).end_ids == {2, 10, 11, 12, 700, 701}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("tokenizer", ["tokenizer.json", "tokenizer.model"])
def test_text_files_saved_on_windows_give_the_same_prompt(tmp_path, tokenizer, encoding):
    is_json = tokenizer == "tokenizer.json"
    files = {
        tokenizer: sentencepiece_style_json() if is_json else tiktoken_model().decode(),
        "generation_config.json": '{\n"eos_token_id": 11\n}',
        "chat_template.jinja": "{% for m in messages %}\né {{ m.content }}\n{% endfor %}\n",
    }
    saved = {name: text.replace("\n", "\r\n").encode(encoding) for name, text in files.items()}
    plain = read_model_text(write_folder(tmp_path / "plain", files))
    folder = write_folder(tmp_path / "saved", saved)
    messages = [Message("user", "the quick")]
    for flags in ({}, {"chat_template_file": folder / "chat_template.jinja"}):
        text = read_model_text(folder, **flags)
        assert chat_prompt(text.prompts, messages) == chat_prompt(plain.prompts, messages)
        assert chat_prompt(text.prompts, messages).text == "é the quick\n"
        assert 11 in text.end_ids


def test_a_byte_order_mark_that_was_copied_with_a_template_is_dropped(tmp_path):
    source, messages = "\ufeff{{ messages[0].content }}", [Message("user", "Hi")]
    text = read(tmp_path, {"tokenizer_config.json": {"chat_template": source}})
    assert text.prompts.render(messages) == "Hi"
    assert read_model_text(tmp_path, chat_template=source).prompts.render(messages) == "Hi"


def test_the_default_of_several_templates_is_used_and_a_template_file_wins(tmp_path):
    named = [{"name": "tool_use", "template": "A"}, {"name": "default", "template": "B"}]
    for files, expected in [
        ({"tokenizer_config.json": {"chat_template": named}}, "B"),
        ({"chat_template.jinja": "C{{ eos_token }}"}, "C</s>"),
    ]:
        assert chat_prompt(read(tmp_path, files).prompts, [Message("user", "")]).text == expected


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("chatml", "<s><|im_start|>system\nS<|im_end|>\n<|im_start|>user\nU<|im_end|>\n"),
        ("zephyr", "<s><|system|>\nS</s>\n<|user|>\nU</s>\n<|assistant|>\n"),
        ("gemma", "<s><start_of_turn>user\nS\n\nU<end_of_turn>\n<start_of_turn>model\n"),
        ("llama2", "<s>[INST] <<SYS>>\nS\n<</SYS>>\n\nU [/INST]"),
        ("{{ messages | join(eos_token, 'content') }}", "S</s>U"),
    ],
)
def test_a_flag_replaces_the_folders_template(tmp_path, name, expected):
    read(tmp_path, {"chat_template.jinja": "own", "given": name})
    messages = [Message("system", "S"), Message("user", "U")]
    for flags in ({"chat_template": name}, {"chat_template_file": tmp_path / "given"}):
        text = chat_prompt(read_model_text(tmp_path, **flags).prompts, messages).text
        assert text.removesuffix("<|im_start|>assistant\n") == expected


def test_a_named_template_ends_its_turns_even_with_no_token_for_it(tmp_path):
    read(tmp_path, {})
    prompts = read_model_text(tmp_path, chat_template="chatml").prompts
    assert chat_prompt(prompts, [Message("user", "U")]).stops == ("<|im_end|>",)


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ({"chat_template": "vicuna"}, "--chat_template: .* chatml, "),
        ({"chat_template": "{% for %}"}, "--chat_template: "),
        ({"chat_template_file": Path("missing.jinja")}, "--chat_template_file missing.jinja"),
        ({"chat_template": "chatml", "chat_template_file": Path("a")}, "not both"),
    ],
)
def test_a_bad_template_flag_is_named(tmp_path, flags, reason):
    read(tmp_path, {})
    with pytest.raises(FatalError, match=reason):
        read_model_text(tmp_path, **flags)


def test_the_configuration_can_switch_bos_off(tmp_path):
    text = read(tmp_path, {"tokenizer_config.json": {"add_bos_token": False}})
    assert text.prompts.from_text("Hi").tokens == text.tokenizer.encode("Hi")


def test_a_named_tokenizer_wins_over_the_folders(tmp_path):
    write_folder(tmp_path, {"tokenizer.model": sentencepiece_model(), "other": tiktoken_model()})
    assert "<|eot_id|>" in read_model_text(tmp_path, tmp_path / "other").tokenizer.markers
    with pytest.raises(FatalError, match="missing"):
        read_model_text(tmp_path, tmp_path / "missing")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("tokenizer.model", lambda: b""),
        ("tokenizer.model", lambda: sentencepiece_model()[:5001]),
        ("tokenizer.model", lambda: tiktoken_model()[:-2]),
        ("tokenizer.model", lambda: "version https://git-lfs.github.com/spec/v1\n"),
        ("tokenizer.json", lambda: sentencepiece_style_json()[:5000]),
        ("tokenizer.json", lambda: {"hidden_size": 64}),
        ("tokenizer_config.json", lambda: '{"chat_template": '),
        ("tokenizer_config.json", lambda: {"chat_template": "{% for %}"}),
        ("chat_template.jinja", lambda: "{{ messages | no_such_filter }}"),
        ("chat_template.jinja", lambda: "café".encode("latin-1")),
        ("generation_config.json", lambda: {"temperature": -1}),
        ("config.json", lambda: "[]"),
    ],
)
def test_a_bad_file_is_named_in_one_line_and_nothing_is_printed(tmp_path, capfd, name, content):
    with pytest.raises(FatalError, match=name) as raised:
        read(tmp_path, {name: content()})
    assert "\n" not in str(raised.value)
    assert capfd.readouterr() == ("", "")


def test_a_tokenizer_may_be_smaller_than_the_model_but_not_larger(tmp_path):
    assert read(tmp_path, {"config.json": {"vocab_size": 1024}}).tokenizer.size == 700
    with pytest.raises(FatalError, match=r"another model's.* 700 .* 512"):
        read(tmp_path, {"config.json": {"vocab_size": 512}})
