"""What the text completion routes share: the shapes of `prompt`, and the replies to make of it."""

from collections.abc import Callable, Sequence
from typing import Annotated, Literal

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from llama_serve.api.core.catalog import ServedModel
from llama_serve.api.core.constraints import ConstrainedOptions
from llama_serve.api.core.conversation import ImageSource
from llama_serve.api.core.generation import Cutoff, Generation
from llama_serve.api.core.options import Extras, Window, check_token_ids
from llama_serve.api.core.truncation import Truncation
from llama_serve.api.core.vision.turns import read_new_images
from llama_serve.config.limits import (
    MAX_CHOICES,
    MAX_COPIED_ITEMS,
    MAX_IMAGES,
    MAX_REPLIES,
    MAX_TEXT_PARTS,
    MAX_TOKEN_IDS,
    check_limit,
)
from llama_serve.errors import InputError
from llama_serve.ipc.messages import Sampling
from llama_serve.text.chat.prompts import Prompt
from llama_serve.text.grammar.compile import from_json_schema
from llama_serve.text.tokenizers.base import check_length

MEDIA_MARKER = "<__media__>"  # llama-server's, for the place of an image in a prompt

TextOrIds = str | Annotated[list[int | str], Meta(max_length=MAX_TOKEN_IDS)]
NumChoices = Annotated[int, Meta(ge=1, le=MAX_CHOICES)]


class MultimodalPrompt(msgspec.Struct):
    """llama-server's prompt with images."""

    prompt_string: str
    multimodal_data: list[str] = []

    def build(self, model: ServedModel) -> Prompt:
        texts, sources = self.prompt_string.split(MEDIA_MARKER), self.multimodal_data
        if model.vision and len(texts) != len(sources) + 1:
            counts = f"{len(sources)} here, and {len(texts) - 1} {MEDIA_MARKER} in prompt_string"
            raise InputError(f"prompt.multimodal_data: each image needs its marker; {counts}")
        images = read_new_images(model, [*map(ImageSource, sources)], "prompt.multimodal_data")
        return model.text.prompts.from_texts_and_images(texts, images)


OnePrompt = TextOrIds | MultimodalPrompt
Prompts = str | MultimodalPrompt | Annotated[list[int | OnePrompt], Meta(max_length=MAX_TOKEN_IDS)]


def split_prompts(given: Prompts) -> list[OnePrompt]:
    """Split `prompt` into prompts. A list that holds a token id is one; any other is a batch."""
    if not isinstance(given, list):
        return [given]
    batch = [item for item in given if not isinstance(item, int)]
    if len(batch) == len(given):
        if not 1 <= len(batch) <= MAX_REPLIES:
            raise InputError(f"prompt: a batch holds from 1 to {MAX_REPLIES} prompts")
        _check_texts([part for item in batch if isinstance(item, list) for part in item], "prompt")
        with_images = (item for item in batch if isinstance(item, MultimodalPrompt))
        num_images = sum(len(item.multimodal_data) for item in with_images)
        check_limit("prompt", num_images, "images", MAX_IMAGES)
        return batch
    parts = [item for item in given if isinstance(item, int | str)]
    if len(parts) < len(given):
        raise InputError("prompt: in a batch, put each prompt's token ids in a list")
    return [parts]


def build_prompt(model: ServedModel, given: OnePrompt, raw: bool, truncation: Truncation) -> Prompt:
    """Each prompt is fitted at once, before the rest of a batch is tokenized in vain."""
    prompts = model.text.prompts
    if isinstance(given, MultimodalPrompt):
        if given.multimodal_data:
            return truncation.fit(model, given.build(model))
        given = given.prompt_string
    if isinstance(given, str):
        prompt = prompts.from_raw_text(given) if raw else prompts.from_text(given)
        return truncation.fit(model, prompt)
    return prompts.from_tokens(truncation.fit_tokens(model, encode_parts(model, given, "prompt")))


def encode_parts(
    model: ServedModel,
    parts: Sequence[int | str],
    field: str,
    add_bos: bool = True,  # only if the first part is a text
    parse_markers: bool = True,
) -> list[int]:
    tokenizer = model.text.tokenizer
    _check_texts(parts, field)
    check_token_ids(model, [part for part in parts if isinstance(part, int)], field)
    tokens: list[int] = []
    for part in parts:
        if isinstance(part, int):
            tokens.append(part)
        else:
            tokens += tokenizer.encode(part) if parse_markers else tokenizer.encode_unparsed(part)
    return tokenizer.with_bos(tokens) if add_bos and parts and isinstance(parts[0], str) else tokens


def _check_texts(parts: Sequence[int | str], field: str) -> None:
    texts = [part for part in parts if isinstance(part, str)]
    check_limit(field, len(texts), "texts among the ids", MAX_TEXT_PARTS)
    check_length(*texts, field=field)


class TextOptions(ConstrainedOptions, kw_only=True):
    n: NumChoices = 1
    n_cmpl: NumChoices | None = None  # llama-server's name for it
    return_progress: bool = False
    truncate_prompt_tokens: Window | None = None  # vLLM's
    truncation_side: Literal["left", "right"] = "left"

    @property
    def truncation(self) -> Truncation:
        return Truncation(self.truncate_prompt_tokens, self.truncation_side, self.token_limit)

    @property
    def num_choices(self) -> int:
        return self.n_cmpl or self.n

    @property
    def reports_progress(self) -> bool:
        return self.return_progress and self.stream

    def generations(
        self,
        model: ServedModel,
        prompts: Sequence[Prompt],
        defaults: Sampling,
        extras: Extras,
        cutoff: Callable[[], Cutoff | None] = lambda: None,
    ) -> list[Generation]:
        """A Generation for each choice of each prompt, grouped by prompt."""
        grammar = self._grammar()
        prompts = [self.truncation.fit(model, prompt) for prompt in prompts]
        self.check_replies(prompts, grammar)
        extras = replace(extras, grammar=grammar, reports_progress=self.reports_progress)
        choices = [replace(extras, choice=choice) for choice in range(self.num_choices)]
        return [
            Generation(model, prompt, self, defaults, choice, cutoff())
            for prompt in prompts
            for choice in choices
        ]

    def check_replies(self, prompts: Sequence[Prompt], grammar: str) -> None:
        check_limit("n", len(prompts) * self.num_choices, "replies over all prompts", MAX_REPLIES)
        shared = len(grammar) + len(msgspec.json.encode([self.stop, self.logit_bias, self.grammar]))
        num_items = self.num_choices * sum(len(prompt.tokens) + shared for prompt in prompts)
        things = "prompt tokens and bytes of stop, logit_bias and grammar over all replies"
        check_limit("prompt, n", num_items, things, MAX_COPIED_ITEMS)

    def _grammar(self) -> str:
        if found := self.read_schema():
            return from_json_schema(found[1], field=found[0])
        return self.compile_text_grammar()
