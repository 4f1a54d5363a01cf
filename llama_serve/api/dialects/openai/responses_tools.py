"""The tools of /v1/responses, as the plain functions that a chat template knows.

A namespace is flattened into its members' names. A custom tool, which takes free text, becomes a
function of one string, `input`. A hosted tool would have to run here, and is left out.
"""

from collections.abc import Iterable

from msgspec import Struct
from msgspec.structs import replace

from llama_serve.api.http.body import Json
from llama_serve.config.limits import MAX_TOOLS, Name, check_limit
from llama_serve.errors import InputError
from llama_serve.text.chat.messages import Tool
from llama_serve.text.grammar.compile import ANY_OBJECT

_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class _Syntax(Struct):
    syntax: str = ""
    definition: str = ""


class ToolSpec(Struct):
    type: str
    name: Name = ""
    namespace: str | None = None  # set by `flatten`
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    format: _Syntax | None = None
    tools: "list[ToolSpec]" = []

    def to_tool(self) -> Tool:
        name, description = flat_name(self.namespace, self.name), self.description or ""
        if self.type == "function":
            return Tool(name, description, self.parameters or ANY_OBJECT, bool(self.strict))
        if self.format and self.format.definition:
            syntax, definition = self.format.syntax, self.format.definition
            description += f"\nThe string `input` must follow this {syntax} grammar:\n{definition}"
        return Tool(name, description, _FREE_TEXT)


def flat_name(namespace: str | None, name: str) -> str:
    """Codex files its own tools under "functions", and its prompts use their bare names."""
    if not namespace or namespace == "functions":
        return name
    return f"{namespace.removesuffix('__')}__{name}"


def flatten(specs: Iterable[ToolSpec]) -> dict[str, ToolSpec]:
    """The tools that the model may call, by the names under which it sees them."""
    flat: dict[str, ToolSpec] = {}
    for spec in specs:
        check_limit("tools", len(flat) + len(spec.tools), "tools", MAX_TOOLS)
        members = [replace(member, namespace=spec.name) for member in spec.tools]
        for tool in members if spec.type == "namespace" else [spec]:
            if tool.type in ("function", "custom"):
                name = flat_name(tool.namespace, tool.name)
                if not tool.name or name in flat:
                    raise InputError(f"tools: each needs a name of its own, and {name!r} is not")
                flat[name] = tool
    return flat
