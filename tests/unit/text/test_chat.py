"""Conversations to ids, against transformers and against Meta's encodings, built piece by piece."""

import pytest
import sentencepiece
from transformers import PreTrainedTokenizerFast

from llama_serve.errors import InputError
from llama_serve.text.chat.messages import Message
from llama_serve.text.load import read_model_text
from tests.support import text_folders
from tests.support.text_folders import chat_prompt

SYSTEM = Message("system", " Be brief. \n")
EXCHANGE = [Message("user", "  What is 12 + 345?\n"), Message("assistant", "\n357 🦙 ")]
QUESTION = Message("user", 'And <b>"日本語"</b>:\n\n    x = 1\n')
DIALOGS = [[QUESTION], [SYSTEM, QUESTION], [*EXCHANGE, QUESTION], [SYSTEM, *EXCHANGE * 2, QUESTION]]

EVERY_FEATURE = """
{{ bos_token }}{{ strftime_now("%Y") }}
{% if tools is not none %}tools{% endif %}
{% for message in messages %}
    {% if message.role == "system" %}
        {{ message.content }}
        {% continue %}
    {% elif message.role == "assistant" %}
        >{% generation %}{{ message.content | trim }}{% endgeneration %}{{ eos_token }}
    {% else %}
        {{ message | tojson(indent=1) }}
    {% endif %}
{% endfor %}
{% if add_generation_prompt %}        >{% endif %}
"""


def as_dicts(messages):
    return [{"role": message.role, "content": message.content} for message in messages]


def with_template(folder, template):
    files = {
        "tokenizer.json": text_folders.sentencepiece_style_json().replace(
            '"normalized":true', '"normalized":false'
        ),
        "tokenizer_config.json": {
            "bos_token": "<s>",
            "eos_token": {"__type": "AddedToken", "content": "</s>"},
        },
        "chat_template.jinja": template,
    }
    return text_folders.write_folder(folder, files)


def assert_ids_equal_transformers(folder):
    prompts = read_model_text(folder).prompts
    # This class follows tokenizer.json. AutoTokenizer drops SmolLM2's digit splitter.
    reference = PreTrainedTokenizerFast.from_pretrained(folder)
    for messages in DIALOGS:
        expected = reference.apply_chat_template(as_dicts(messages), add_generation_prompt=True)
        assert chat_prompt(prompts, messages).tokens == expected["input_ids"]
    messages = [*DIALOGS[-1], Message("assistant", "It is")]
    expected = reference.apply_chat_template(as_dicts(messages), continue_final_message=True)
    assert chat_prompt(prompts, messages).tokens == expected["input_ids"]


def test_smollm_ids_equal_transformers():
    assert_ids_equal_transformers(text_folders.smollm_folder())


def test_the_template_dialect_equals_that_of_transformers(tmp_path):
    assert_ids_equal_transformers(with_template(tmp_path, EVERY_FEATURE))


@pytest.mark.parametrize(
    ("template", "reason"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ messages.append(1) }}", "unsafe"),
    ],
)
def test_a_template_that_refuses_is_an_input_error(tmp_path, template, reason):
    prompts = read_model_text(with_template(tmp_path, template)).prompts
    with pytest.raises(InputError, match=reason):
        chat_prompt(prompts, [QUESTION])


@pytest.mark.parametrize("messages", DIALOGS)
def test_llama2_dialog_is_metas(llama2, messages):
    reference = sentencepiece.SentencePieceProcessor(model_proto=text_folders.sentencepiece_model())
    texts = [message.content for message in messages]
    if messages[0].role == "system":
        texts[:2] = [f"<<SYS>>\n{texts[0]}\n<</SYS>>\n\n{texts[1]}"]
    texts, expected = [text.strip() for text in texts], []
    while len(texts) > 1:
        exchange = f"[INST] {texts.pop(0)} [/INST] {texts.pop(0)} "
        expected += reference.encode(exchange, add_bos=True, add_eos=True)
    expected += reference.encode(f"[INST] {texts[0]} [/INST]", add_bos=True)
    assert chat_prompt(llama2.prompts, messages).tokens == expected


@pytest.mark.parametrize("messages", DIALOGS)
def test_codellama_70b_dialog_is_metas(codellama_70b, messages):
    model = text_folders.sentencepiece_model("<step>")
    reference = sentencepiece.SentencePieceProcessor(model_proto=model)
    step, expected = reference.piece_to_id("<step>"), [reference.bos_id()]
    for turn in messages if messages[0] == SYSTEM else [Message("system", ""), *messages]:
        body = reference.encode(f"\n\n {turn.content.strip()}") if turn.content else []
        expected += [*reference.encode(f" Source: {turn.role}"), *body, step]
    expected += reference.encode(" Source: assistant\nDestination: user")
    expected += reference.encode("\n\n ")
    assert chat_prompt(codellama_70b.prompts, messages).tokens == expected
    assert codellama_70b.end_ids == {step, reference.eos_id()}


@pytest.mark.parametrize("messages", DIALOGS)
def test_llama3_dialog_is_metas(llama3, messages):
    encode, bos = llama3.tokenizer.encode, len(text_folders.tiktoken_ranks())
    expected = [bos]
    for turn in [*messages, Message("assistant", "")]:
        expected += [bos + 6, *encode(turn.role), bos + 7, *encode("\n\n")]
        expected += [*encode(turn.content.strip()), bos + 9]
    assert chat_prompt(llama3.prompts, messages).tokens == expected[:-1]
    assert llama3.end_ids >= {bos + 1, bos + 9}


def test_llama2_takes_turns_that_do_not_alternate(llama2):
    prompt = chat_prompt(llama2.prompts, [Message("user", "One."), Message("user", "Two.")])
    assert prompt.text == "<s>[INST] One.\n\nTwo. [/INST]"


@pytest.mark.parametrize("prefill", ["Sure:\n```python\n", "    x = ", " \n"])
def test_an_open_turn_stays_open_byte_for_byte(any_model, prefill):
    opening = chat_prompt(any_model.prompts, [QUESTION]).text
    prompt = chat_prompt(any_model.prompts, [QUESTION, Message("assistant", prefill)])
    space = " " if opening.endswith("[/INST]") and not prefill.startswith(" ") else ""
    assert prompt.text == opening + space + prefill
    assert not prompt.drop_first_space


def test_quoted_markers_add_no_control_id(any_model):
    tokenizer = any_model.tokenizer

    def control_ids(text):
        roles = ["system", "user", "assistant", "user", "assistant"]
        prompt = chat_prompt(any_model.prompts, [Message(role, text) for role in roles])
        assert prompt.text.count(text) == tokenizer.decode(prompt.tokens).count(text) == len(roles)
        return [token for token in prompt.tokens if token in tokenizer.marker_ids]

    assert control_ids(f"see {''.join(tokenizer.markers)}!") == control_ids("see nothing!")


def test_a_base_model_gets_a_transcript_that_ends_at_the_next_turn(tmp_path):
    text_folders.write_folder(tmp_path, {"tokenizer.model": text_folders.sentencepiece_model()})
    prompt = chat_prompt(read_model_text(tmp_path).prompts, [Message("user", "Hi")])
    assert prompt.text == "<s>User: Hi\n\nAssistant:"
    assert prompt.drop_first_space
    assert "\n\nUser:" in prompt.stops


# Like Mistral's, it wants roles in turn and puts the system text in the last message only; like
# Qwen3's, it gives a finished reply a thought.
FUSSY = """
{%- set turns = messages[1:] -%}
{%- for turn in turns -%}
  {%- if (turn.role == "user") != loop.index is odd -%}{{ raise_exception("No") }}{%- endif -%}
  {%- if turn.role == "assistant" -%}<think></think>{{ turn.content }}
  {%- else -%}[{{ messages[0].content + ": " if loop.last }}{{ turn.content }}]{%- endif -%}
{%- endfor -%}
"""


@pytest.mark.parametrize(
    ("last", "expected"),
    [(Message("assistant", "Sure"), "[S: U]Sure"), (Message("user", "V"), "[S: U\n\nV]")],
)
def test_a_fussy_template_loses_and_adds_nothing(tmp_path, last, expected):
    prompts = read_model_text(with_template(tmp_path, FUSSY)).prompts
    messages = [Message("system", "S"), Message("user", "U"), last]
    assert chat_prompt(prompts, messages).text == expected


def test_an_enormous_text_is_refused_before_it_is_tokenized(any_model):
    with pytest.raises(InputError, match="4000001 characters"):
        any_model.tokenizer.encode("a" * 4_000_001)
