"""What the text completion routes share: the shapes of `prompt`, and the replies to make of it."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from llama_serve.api.generation import Cutoff, Generation
from llama_serve.api.model import ServedModel
from llama_serve.api.options import MAX_REPLIES, Extras, Options, check_token_ids
from llama_serve.errors import InputError
from llama_serve.jobs import Sampling
from llama_serve.text.grammar import ANY_OBJECT, from_gbnf, from_json_schema
from llama_serve.text.prompts import Prompt

MAX_TEXT_PARTS = 4096  # each is a call to the tokenizer

OnePrompt = str | list[int | str]
Prompts = str | list[int | OnePrompt]
NumChoices = Annotated[int, Meta(ge=1, le=MAX_REPLIES)]
Schema = dict[str, Any]


def split_prompts(given: Prompts) -> list[OnePrompt]:
    """A list with an id in it is one prompt, of ids and texts. Any other list is a batch."""
    if isinstance(given, str):
        return [given]
    batch = [item for item in given if not isinstance(item, int)]
    if len(batch) == len(given):
        if not 1 <= len(batch) <= MAX_REPLIES:
            raise InputError(f"prompt: a batch holds from 1 to {MAX_REPLIES} prompts")
        return batch
    parts = [item for item in given if not isinstance(item, list)]
    if len(parts) < len(given):
        raise InputError("prompt: in a batch, put each prompt's token ids in a list")
    return [parts]


def build_prompt(model: ServedModel, given: OnePrompt, raw: bool) -> Prompt:
    prompts = model.text.prompts
    if isinstance(given, str):
        return prompts.from_raw_text(given) if raw else prompts.from_text(given)
    return prompts.from_tokens(encode_parts(model, given, "prompt"))


def encode_parts(
    model: ServedModel,
    parts: Sequence[int | str],
    field: str,
    add_bos: bool = True,  # it goes only before a text
    parse_markers: bool = True,
) -> list[int]:
    tokenizer = model.text.tokenizer
    if sum(isinstance(part, str) for part in parts) > MAX_TEXT_PARTS:
        raise InputError(f"{field}: it may mix at most {MAX_TEXT_PARTS} texts with its ids")
    tokens: list[int] = []
    for part in parts:
        if isinstance(part, int):
            check_token_ids(model, [part], field)
            tokens.append(part)
        else:
            tokens += tokenizer.encode(part) if parse_markers else tokenizer.encode_unparsed(part)
    return tokenizer.with_bos(tokens) if add_bos and parts and isinstance(parts[0], str) else tokens


class _NamedSchema(Struct, frozen=True):
    schema: Schema | None = None


class _ResponseFormat(Struct, frozen=True):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: _NamedSchema = _NamedSchema()
    schema: Schema | None = None  # where llama-server takes it


class TextOptions(Options, kw_only=True):
    n: NumChoices = 1
    n_cmpl: NumChoices | None = None  # llama-server's name for it
    grammar: str | None = None
    json_schema: Schema | Literal[""] = ""
    response_format: _ResponseFormat = _ResponseFormat()

    @property
    def num_choices(self) -> int:
        return self.n_cmpl or self.n

    def generations(
        self,
        model: ServedModel,
        prompts: Sequence[Prompt],
        defaults: Sampling,
        extras: Extras,
        cutoff: Callable[[], Cutoff | None] = lambda: None,
    ) -> list[Generation]:
        """All of the first prompt's choices, then the next one's."""
        if len(prompts) * self.num_choices > MAX_REPLIES:
            raise InputError(f"n: one request gets at most {MAX_REPLIES} replies, over all prompts")
        grammar = self._grammar()
        choices = [
            msgspec.structs.replace(extras, grammar=grammar, choice=choice)
            for choice in range(self.num_choices)
        ]
        return [
            Generation(model, prompt, self, defaults, choice, cutoff())
            for prompt in prompts
            for choice in choices
        ]

    def schemas(self) -> dict[str, Schema]:
        """The schema that the reply must fit, if there is one, under the name of its field."""
        schemas: dict[str, Schema] = {}
        # {} asks for any JSON, except beside `grammar`, where SillyTavern means nothing by it.
        if isinstance(self.json_schema, dict) and (self.json_schema or self.grammar is None):
            schemas["json_schema"] = self.json_schema
        if (form := self.response_format).type != "text":
            schemas["response_format"] = form.json_schema.schema or form.schema or ANY_OBJECT
        if len(schemas) + bool(self.grammar) > 1:
            raise InputError("grammar, json_schema, response_format: give only one of them")
        return schemas

    def _grammar(self) -> str:
        for field, schema in self.schemas().items():
            return from_json_schema(schema, field)
        return from_gbnf(self.grammar, "grammar") if self.grammar else ""
