"""Which of a model's templates is used, and what its probes conclude, against transformers."""

import json

import pytest
from transformers import PreTrainedTokenizerFast

from llama_serve.text.chat.messages import Message, Tool, ToolCall
from llama_serve.text.load import read_model_text
from llama_serve.text.tools.hermes import HERMES
from llama_serve.text.tools.llama3 import LLAMA3
from tests.support.text_folders import sentencepiece_style_json, write_folder

SCHEMA = {"type": "object", "properties": {"a": {"type": "string"}}, "required": ["a"]}
TOOL = Tool("save", "Save.", SCHEMA)
DEFINITION = {
    "type": "function",
    "function": {"name": "save", "description": "Save.", "parameters": SCHEMA},
}
SYSTEM, LATE_SYSTEM = Message("system", "Be brief."), Message("system", "Be kind.")
USER, REPLY = Message("user", "Hi"), Message("assistant", "Hello", reasoning="Greet.")
CALL = Message("assistant", "", (ToolCall("id", "save", '{"a": "b"}'),), reasoning="Save it.")
RESULT = Message("tool", "Saved", tool_call_id="id")

TURNS = "{% for m in messages %}[{{ m.role }}]{{ m.content }}CALLS{% endfor %}"
TOOLS = "{% for tool in tools %}{{ tool | tojson }}{% endfor %}"
DEFAULT = "default:" + TURNS.replace("CALLS", "")


def tool_template(call):
    return TOOLS + TURNS.replace("CALLS", "{% for c in m.tool_calls %}" + call + "{% endfor %}")


HERMES_CALLS = tool_template("<tool_call>\n{{ c.function | tojson }}\n</tool_call>")
LLAMA3_CALLS = tool_template(
    '{{ {"name": c.function.name, "parameters": c.function.arguments} | tojson }}'
)


def listed(**templates):
    return {"chat_template": [{"name": k, "template": v} for k, v in templates.items()]}


def write(folder, files):
    (folder / "additional_chat_templates").mkdir()
    return write_folder(folder, {"tokenizer.json": sentencepiece_style_json()} | files)


def as_dict(message):
    calls = [
        {"id": c.id, "function": {"name": c.name, "arguments": json.loads(c.arguments)}}
        for c in message.tool_calls
    ]
    turn = {"role": message.role, "content": message.content}
    return turn | {"reasoning_content": message.reasoning, "tool_calls": calls}


def assert_equals_transformers(folder, messages, has_tools, **variables):
    expected = PreTrainedTokenizerFast.from_pretrained(folder).apply_chat_template(
        list(map(as_dict, messages)),
        tools=[DEFINITION] if has_tools else None,
        add_generation_prompt=True,
        tokenize=False,
        **variables,
    )
    prompts = read_model_text(folder).prompts
    assert prompts.render(messages, [TOOL] if has_tools else [], variables) == expected


LAYOUTS = {
    "list": lambda tool_use: {
        "tokenizer_config.json": listed(rag="{% if %}", tool_use=tool_use, default=DEFAULT)
    },
    "dict": lambda tool_use: {
        "tokenizer_config.json": {"chat_template": {"tool_use": tool_use, "default": DEFAULT}}
    },
    "files": lambda tool_use: {
        "tokenizer_config.json": listed(default="stale", tool_use="stale"),
        "chat_template.jinja": DEFAULT,
        "additional_chat_templates/tool_use.jinja": tool_use,
    },
    "folder": lambda tool_use: {
        "additional_chat_templates/default.jinja": DEFAULT,
        "additional_chat_templates/tool_use.jinja": tool_use,
    },
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("tool_use", "history", "syntax"),
    [
        (HERMES_CALLS, [CALL, RESULT], HERMES),
        (HERMES_CALLS.replace("\n", ""), [CALL, RESULT], HERMES),
        (LLAMA3_CALLS, [CALL, RESULT], LLAMA3),
        (tool_template(""), [], HERMES),
    ],
    ids=["hermes", "hermes_unspaced", "llama3", "no_calls"],
)
def test_tool_use_serves_requests_with_tools(tmp_path, layout, tool_use, history, syntax):
    folder = write(tmp_path, LAYOUTS[layout](tool_use))
    assert_equals_transformers(folder, [SYSTEM, USER], has_tools=False)
    assert_equals_transformers(folder, [SYSTEM, USER, *history], has_tools=True)
    assert read_model_text(folder).prompts.template.tool_syntax is syntax


@pytest.mark.parametrize(
    ("config", "older"),
    [
        ({"sep_token": "</s>", "eot_token": "<s>", "add_eos_token": False}, {}),
        ({"extra_special_tokens": {"eot_token": "</s>"}}, {}),
        ({"model_specific_special_tokens": {"eot_token": "</s>"}}, {}),
        ({"sep_token": "<s>"}, {"sep_token": {"content": "</s>"}}),
        (
            {"pad_token": None, "added_tokens_decoder": {"1": {"content": "<s>"}}},
            {"pad_token": "</s>"},
        ),
    ],
)
def test_a_template_sees_every_token_that_the_folder_names(tmp_path, config, older):
    files = {
        "chat_template.jinja": "{{sep_token}}|{{eot_token}}|{{pad_token}}|{{add_eos_token}}",
        "tokenizer_config.json": config,
        "special_tokens_map.json": older,
    }
    assert_equals_transformers(write(tmp_path, files), [USER], has_tools=False)


def test_a_template_file_hides_the_configs_tool_use_template(tmp_path):
    files = {
        "tokenizer_config.json": listed(default=DEFAULT, tool_use=LLAMA3_CALLS),
        "chat_template.jinja": HERMES_CALLS,
    }
    assert_equals_transformers(write(tmp_path, files), [USER, CALL, RESULT], has_tools=True)


@pytest.mark.parametrize("tool_use", [tool_template("Action: {{ c.function.name }}"), "{% if %}"])
def test_tools_still_work_if_the_tool_use_template_cannot_serve(tmp_path, tool_use):
    prompts = read_model_text(write(tmp_path, LAYOUTS["list"](tool_use))).prompts
    text = prompts.render([USER], [TOOL])
    assert text.startswith("default:") and "<tool_call>" in text and "Save." in text


def test_a_template_that_loops_over_tools_also_serves_requests_without_any(tmp_path):
    folder = write(tmp_path, {"tokenizer_config.json": listed(tool_use=HERMES_CALLS)})
    text = read_model_text(folder).prompts.render([SYSTEM, USER])
    assert text == "[system]Be brief.[user]Hi"


@pytest.mark.parametrize("name", ["chat_template.json", "processor_config.json"])
def test_a_processors_template_is_the_last_resort(tmp_path, name):
    folder = write(tmp_path, {name: {"chat_template": DEFAULT}})
    assert read_model_text(folder).prompts.render([USER]) == "default:[user]Hi"
    write_folder(folder, {"tokenizer_config.json": {"chat_template": "own"}})
    assert_equals_transformers(folder, [USER], has_tools=False)


@pytest.mark.parametrize(
    "demand",
    [
        "",  # Like Hermes 3's, the template itself fails unless there are tools.
        "{{ raise_exception('System first') if messages[0].role != 'system' }}",
        "{{ (messages | selectattr('role', 'eq', 'system') | first).content }}",
        "{{ 'Today is ' + date }}",
        "{{ raise_exception('Give a date') if not date }}",
        "{{ tools[0].function.parameters.required + [] }}",
        "{% for m in messages if m.role == 'assistant' and not m.reasoning_content %}"
        "{{ raise_exception('Think') }}{% endfor %}",
        "{{ raise_exception('Greet') if 'Hi' not in messages | map(attribute='content') }}",
    ],
)
def test_a_template_that_refuses_a_probe_still_gets_the_conversation_as_it_is(tmp_path, demand):
    folder = write(tmp_path, {"chat_template.jinja": demand + HERMES_CALLS})
    for rest in ([], [REPLY, LATE_SYSTEM, USER], [CALL, RESULT]):
        assert_equals_transformers(folder, [SYSTEM, USER, *rest], has_tools=True, date="Monday")


def test_a_system_message_that_is_dropped_only_beside_tools_is_kept(tmp_path):
    template = HERMES_CALLS.replace("in tools", "in tools or []").replace(
        "in messages", "in messages if m.role != 'system' or not tools"
    )
    folder = write(tmp_path, {"chat_template.jinja": template})
    assert_equals_transformers(folder, [SYSTEM, USER], has_tools=False)
    text = read_model_text(folder).prompts.render([SYSTEM, USER], [TOOL])
    assert text.endswith("[user]Be brief.\n\nHi")


def test_a_late_system_message_is_not_hoisted_over_earlier_turns(tmp_path):
    template = (
        "{% for m in messages if m.role == 'system' %}[system]{{ m.content }}{% endfor %}"
        "{% for m in messages if m.role != 'system' %}[{{ m.role }}]{{ m.content }}{% endfor %}"
    )
    prompts = read_model_text(write(tmp_path, {"chat_template.jinja": template})).prompts
    text = prompts.render([SYSTEM, USER, REPLY, LATE_SYSTEM, USER])
    assert text == "[system]Be brief.[user]Hi[assistant]Hello[user]Be kind.\n\nHi"
