"""The grammar that holds a chat reply to its form: a thought, then calls, JSON or free text."""

import json
from collections.abc import Mapping
from dataclasses import replace

from llama_serve.errors import InputError
from llama_serve.text.chat.messages import END_THINK, THINK, Tool
from llama_serve.text.grammar.compile import (
    ANY_OBJECT,
    check_size,
    from_json_schema,
    from_lark,
    json_rule,
)
from llama_serve.text.tokenizers.base import any_of
from llama_serve.text.tools.parameters import Schema, parameter, properties, resolve
from llama_serve.text.tools.parser import ReplyForm
from llama_serve.text.tools.syntax import END_PARAMETER, PARAMETER

_ANY_TEXT = "/(?s:.*)/"
_JSON_TYPES = {"array", "boolean", "integer", "null", "number", "object", "string"}
# Keywords that tie an object's members together, which rules for one member each cannot follow.
_JOINT_KEYWORDS = {"allOf", "anyOf", "oneOf", "not", "if", "enum", "const", "patternProperties"}
_JOINT_KEYWORDS |= {"minProperties", "maxProperties", "dependentRequired", "dependentSchemas"}


def reply_grammar(form: ReplyForm, markers: Mapping[str, int]) -> str:
    """It is empty if the form asks for nothing that needs one."""
    is_strict = any(tool.strict for tool in form.tools.values())
    if form.schema is None and not form.needs_call and not is_strict:
        return ""
    control_ids = {tag: markers[tag] for tag in form.tags if tag in markers}
    try:
        return _Builder(form, control_ids).build()
    except InputError:  # Schemas that hold one by one may fail together, or member by member.
        is_xml = form.syntax.body == "xml"
        tools = {
            name: tool if tool.strict else replace(tool, parameters=_loose(tool.parameters, is_xml))
            for name, tool in form.tools.items()
        }
        return _Builder(replace(form, tools=tools), control_ids).build()


def _string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class _Builder:
    """Methods return Lark expressions, and collect the rules that those refer to."""

    def __init__(self, form: ReplyForm, control_ids: Mapping[str, int]) -> None:
        self._form = form
        self._control_ids = control_ids
        self._rules: list[str] = []
        self._num_chars = 0

    def build(self) -> str:
        form = self._form
        answers = self._answers_with_calls() if form.tools else []
        if form.schema is not None and not form.needs_call:
            from_json_schema(form.schema, "the reply's schema")  # so that the tools get no blame
            answers.append(self._rule(json_rule(form.schema)))
        lark = "\n".join([f"start: {self._reasoning()} ({' | '.join(answers)})", *self._rules])
        return from_lark(lark, "tools")

    def _reasoning(self) -> str:
        if self._form.reasoning == "none":
            return ""
        rest = f"{self._text_through(END_THINK)} /[ \\n]{{1,4}}/?"
        if self._form.reasoning == "open":
            return rest
        if THINK in self._control_ids:
            return f"({self._literal(THINK)} {rest})?"
        # Lazy, or free text would swallow the tag.
        return f"({self._rule(_string(THINK), '[lazy]')} {rest})?"

    def _answers_with_calls(self) -> list[str]:
        form, syntax = self._form, self._form.syntax
        call = self._rule(" | ".join(map(self._call, form.tools.values())))
        more = form.is_parallel and syntax.between and f"({self._literal(syntax.between)} {call})*"
        calls = self._rule(f"{call} {more or ''} {self._literal(syntax.end)}")
        sign = syntax.openers[-1]
        at_once = f"{self._literal(syntax.start)} {calls}"
        after_sign = f"{self._literal(syntax.start.rpartition(sign)[2])} {calls}"
        if syntax.is_bare and form.schema is not None:
            return [self._bare_call_beside_json(), f"{self._literal(sign)} {after_sign}"]
        if form.needs_call or form.schema is not None:
            return [at_once, f"{self._literal(sign)} {after_sign}"] if syntax.is_bare else [at_once]
        if syntax.is_bare:
            text = self._text_without(sign, r"/\s*([^{\s](?s:.*))?/")
            return [at_once, text, f"{text} {self._literal(sign)} {after_sign}"]
        if syntax.body == "xml" and syntax.openers[0] in self._control_ids:
            text = self._text_without(sign)
            return [text, f"{text} {at_once}"]
        return [self._text_without(sign), f"{self._text_through(sign)} {after_sign}"]

    def _bare_call_beside_json(self) -> str:
        """The lexer never goes back, so a call that begins like the answer must be cut like it."""
        heads = (
            f"{_string(_string(name))} /, ?/ {_string(_string('parameters'))} /: ?/ "
            + self._rule(json_rule(_enforceable(tool)))
            for name, tool in self._form.tools.items()
        )
        return f'"{{" {_string(_string("name"))} /: ?/ ({" | ".join(heads)}) "}}"'

    def _call(self, tool: Tool) -> str:
        is_xml = self._form.syntax.body == "xml"
        schema = _enforceable(tool, is_xml)
        arguments = self._xml_arguments(tool, schema) if is_xml else self._rule(json_rule(schema))
        return f"{self._literal(tool.name + self._form.syntax.middle)} {arguments}"

    def _xml_arguments(self, tool: Tool, root: Schema) -> str:
        whole, members = resolve(root, root), properties(root)
        if tool.strict and (joint := _JOINT_KEYWORDS & whole.keys()):
            raise InputError(f"tools: {tool.name}: {min(joint)} cannot be enforced on this model")
        required = dict.fromkeys(whole.get("required", ()))
        if "properties" not in whole and not required and "additionalProperties" not in whole:
            return f'({_string(PARAMETER)} /[^>\\n]+/ ">\\n" {self._free_value()})*'
        return " ".join(
            f"({_string(f'{PARAMETER}{name}>{chr(10)}')} {self._xml_value(root, name)})"
            + ("" if name in required else "?")
            for name in {**members, **required}
            if members.get(name) is not False
        )

    def _xml_value(self, root: Schema, name: str) -> str:
        expected, closer = parameter(root, name), f"\n{END_PARAMETER}\n"
        if expected.choices:
            words = ("null" if choice is None else choice for choice in expected.choices)
            return self._rule(" | ".join(_string(word + closer) for word in words))
        if expected.is_text:
            return self._free_value()
        extra = resolve(root, root).get("additionalProperties")
        schema = _standing_alone(properties(root).get(name, extra), root)
        return f"{self._rule(json_rule(schema))} {_string(closer)}"

    def _free_value(self) -> str:
        return f'{self._text_through(END_PARAMETER)} "\\n"'

    def _literal(self, text: str) -> str:
        parts = filter(None, any_of(self._control_ids).split(text))
        ids = self._control_ids
        return " ".join(f"<[{ids[part]}]>" if part in ids else _string(part) for part in parts)

    def _text_through(self, tag: str) -> str:
        if tag in self._control_ids:
            return f"{self._text_without(tag)} {self._literal(tag)}"
        return self._rule(f"{_ANY_TEXT} {_string(tag)}", "[lazy]")

    def _text_without(self, tag: str, text: str = _ANY_TEXT) -> str:
        """The parser would take the tag for one even if it were spelled in ordinary tokens."""
        name = f"TEXT_{len(self._rules)}"
        self._rules.append(f"{name}: {text} & ~({_ANY_TEXT} {_string(tag)} {_ANY_TEXT})")
        return name + "?"

    def _rule(self, body: str, options: str = "") -> str:
        self._num_chars += len(body)
        check_size(self._num_chars, "tools")  # as it grows: references can repeat a large schema
        name = f"rule_{len(self._rules)}"
        self._rules.append(f"{name}{options}: {body}")
        return name


def _enforceable(tool: Tool, is_xml: bool = False) -> Schema:
    """The schema to hold arguments to. Only a strict tool fails for one that llguidance lacks."""
    schema = {**tool.parameters, **ANY_OBJECT}
    members = schema.get("properties")
    is_plain = isinstance(members, Mapping) and not schema.keys() & {"$ref", *_JOINT_KEYWORDS}
    if is_plain and all(name in schema["properties"] for name in _required(schema)):
        # Left open, the object lets a small model invent members until its tokens run out.
        schema.setdefault("additionalProperties", False)
    try:
        from_json_schema(schema, f"tools: {tool.name}")
    except InputError:
        if tool.strict:
            raise
        return _loose(schema, is_xml)
    return schema


def _loose(schema: Schema, is_xml: bool) -> Schema:
    """Only the members' names and types, which can always be enforced."""
    members = {key: _of_types(parameter(schema, key).types, is_xml) for key in properties(schema)}
    return {**ANY_OBJECT, "properties": members, "required": _required(schema)}


def _required(schema: Schema) -> list[str]:
    listed = schema.get("required")
    return [name for name in listed if type(name) is str] if type(listed) is list else []


def _of_types(names: frozenset[str], is_xml: bool) -> Schema:
    """A name that JSON lacks, such as "str", allows any value, which in XML is read as text."""
    if names <= _JSON_TYPES:
        return {"type": sorted(names)} if names else {}
    return {"type": "string"} if is_xml else {}


def _standing_alone(member: object, root: Schema) -> Schema:
    """A part of `root` as a schema of its own, whose references still lead where they did."""
    if not isinstance(member, Mapping):
        return {}
    if '"$ref": "#' not in json.dumps(member):
        return member
    moved = json.dumps({"$defs": {"root": root}, "allOf": [member]})
    schema: Schema = json.loads(moved.replace('"$ref": "#', '"$ref": "#/$defs/root'))
    return schema
