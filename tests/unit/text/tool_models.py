"""Model folders that call tools: SmolLM2's vocabulary, with each family's syntax and habits."""

import json

import tokenizers

from tests.support import text_folders

_CHATML = """
{%- if tools -%}<|im_start|>system{{ "\\n" }}{{ tools | tojson }}<|im_end|>{%- endif -%}
{%- for m in messages -%}
  {%- if m.role == "system" and not loop.first -%}LATE_SYSTEM{%- endif -%}
  {{- "<|im_start|>" + m.role + "\\n" -}}
  {%- if m.reasoning_content -%}
    {{- "<think>\\n" + m.reasoning_content + "\\n</think>\\n\\n" -}}
  {%- endif -%}
  {{- m.content -}}
  {%- for call in m.tool_calls -%}
    {{- "\\n" if m.content or not loop.first -}}CALL
  {%- endfor -%}
  {{- "<|im_end|>" -}}
{%- endfor -%}
{%- if add_generation_prompt -%}{{ "<|im_start|>assistant\\n" }}OPENING{%- endif -%}
"""
_HERMES = (
    _CHATML.replace("LATE_SYSTEM", "{% continue %}")
    .replace("OPENING", "")
    .replace("CALL", '{{ "<tool_call>\\n" + call.function | tojson + "\\n</tool_call>" }}')
)
_XML = (
    _CHATML.replace("LATE_SYSTEM", '{{ raise_exception("The system speaks first") }}')
    .replace("OPENING", '{{ "<think>\\n" }}{{ "\\n</think>\\n\\n" if enable_thinking is false }}')
    .replace(
        "CALL",
        """{{- "<tool_call>\\n<function=" + call.function.name + ">\\n" -}}
        {%- for key, value in call.function.arguments | items -%}
          {{- "<parameter=" + key + ">\\n" -}}
          {{- value | tojson if value is iterable and value is not string else value -}}
          {{- "\\n</parameter>\\n" -}}
        {%- endfor -%}
        {{- "</function>\\n</tool_call>" -}}""",
    )
)
_LLAMA3 = (
    _CHATML.replace("LATE_SYSTEM", "")
    .replace("OPENING", "")
    .replace("<think>", "")
    .replace("</think>", "")
    .replace(
        "CALL",
        """{{- raise_exception("One call at a time") if not loop.first -}}
        {{- {"name": call.function.name, "parameters": call.function.arguments} | tojson -}}""",
    )
)
# It wants short ids and roles in turn, and writes the system text into a final user message only.
_MISTRAL = """
{%- set system = messages[0].content + "\\n\\n" if messages[0].role == "system" else "" -%}
{%- set turns = messages[1:] if system else messages -%}
{%- for m in turns if m.role != "tool" and not m.tool_calls -%}
  {{- raise_exception("Take turns") if m.role != loop.cycle("user", "assistant") -}}
{%- endfor -%}
{{- "[TOOLS]" + tools | tojson if tools -}}
{%- for m in turns -%}
  {%- if m.role == "user" -%}[INST]{{ system if loop.last }}{{ m.content }}[/INST]
  {%- elif m.role == "tool" -%}
    {{- raise_exception("Bad id") if m.tool_call_id | length != 9 -}}
    [RESULT]{{ m.tool_call_id }}:{{ m.content }}
  {%- else -%}{{ m.content }}WRITE<|im_end|>
  {%- endif -%}
{%- endfor -%}
"""
_LIST = """{%- if m.tool_calls -%}
  {{ "[TOOL_CALLS]" + m.tool_calls | map(attribute="function") | list | tojson }}
{%- endif -%}"""
_NAMED = """{%- for call in m.tool_calls -%}
  [TOOL_CALLS]{{ call.function.name }}[ARGS]{{ call.function.arguments | tojson }}
{%- endfor -%}"""
_TAGS = ["<tool_call>", "</tool_call>", "<think>", "</think>"]

# The template, and the tags that are control tokens.
FAMILIES = {
    "hermes": (_HERMES, []),
    "hermes_control": (_HERMES, _TAGS),
    "xml": (_XML, []),
    "xml_control": (_XML, _TAGS),
    "llama3": (_LLAMA3, ["<|python_tag|>"]),
    "mistral_list": (_MISTRAL.replace("WRITE", _LIST), ["[TOOL_CALLS]"]),
    "mistral_spaced": (_MISTRAL.replace("WRITE", _LIST.replace("S]", "S] ")), ["[TOOL_CALLS]"]),
    "mistral": (_MISTRAL.replace("WRITE", _NAMED), ["[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"]),
}


def write_family(folder, name):
    template, control_tags = FAMILIES[name]
    tokenizer = tokenizers.Tokenizer.from_file(str(text_folders.smollm_folder() / "tokenizer.json"))
    tokenizer.add_special_tokens(control_tags)
    files = {
        "tokenizer.json": tokenizer.to_str(),
        "tokenizer_config.json": json.dumps({"eos_token": "<|im_end|>"}),
        "chat_template.jinja": template,
    }
    return text_folders.write_folder(folder, files)
