"""What a client sent, be it messages, text or ids, to the ids that the model should see."""

import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

from llama_serve.config.settings import Settings
from llama_serve.errors import InputError
from llama_serve.ipc.images import ImageMarkers
from llama_serve.text.chat.foreign_formats import Conversation, parse_chat
from llama_serve.text.chat.images import Image, PlacedImage, encode_with_images
from llama_serve.text.chat.infill import Infiller, NoInfillMarkers
from llama_serve.text.chat.infill_formats import CODE_LLAMA, Infill, parse_infill
from llama_serve.text.chat.messages import Message, Tool, open_turn
from llama_serve.text.chat.template import ChatTemplate
from llama_serve.text.fair_share import one_per_owner
from llama_serve.text.tokenizers.base import Tokenizer, check_length, unquote


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    text: str
    format: str = "raw"
    drop_first_space: bool = False  # the reply's first space, if any, only parts it from the prompt
    stops: tuple[str, ...] = ()
    follows_tool_result: bool = False
    images: Sequence[PlacedImage] = ()  # `text` has one placeholder for each
    # What a text was recognised as:
    reading: Infill | Conversation | None = field(default=None, compare=False)


@dataclass(frozen=True)
class PromptBuilder:
    tokenizer: Tokenizer
    template: ChatTemplate
    infiller: Infiller | None = None
    chat_needs_bos: bool = False  # a GGUF file's template may count on the server to add it
    template_variables: Mapping[str, object] = field(default_factory=dict)
    must_infill: bool = False  # With no markers, it continues the prefix.
    image_markers: ImageMarkers | None = None  # if the model sees

    def with_settings(self, settings: Settings) -> "PromptBuilder":
        variables, must_infill = settings.chat_template_kwargs, settings.role == "infill"
        return replace(self, template_variables=variables, must_infill=must_infill)

    @property
    def can_infill(self) -> bool:
        return self.infiller is not None or self.must_infill

    def from_tokens(self, tokens: list[int]) -> Prompt:
        return Prompt(tokens, self.tokenizer.decode(tokens))

    def from_raw_text(self, text: str) -> Prompt:
        check_length(text)
        # Code Llama's markers are written with spaces that belong to them, not to the text.
        is_code_llama = self.infiller is not None and self.infiller.format is CODE_LLAMA
        if is_code_llama and (infill := CODE_LLAMA.parse(text)):
            return Prompt(self._infill_prompt(infill, "raw").tokens, text)
        return Prompt(self.tokenizer.with_bos(self.tokenizer.encode(text)), text)

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] = (),
        variables: Mapping[str, object] | None = None,  # the request's, which win
        opens_turn: bool = True,
    ) -> str:
        variables = {**self.template_variables, **(variables or {})}
        quote, markers = self.tokenizer.quote, self.image_markers
        render = partial(self.template.render, messages, quote, tools, variables, opens_turn)
        if not (markers and (num_images := sum(len(message.images) for message in messages))):
            return render()
        with suppress(InputError):
            if (text := render()).count(markers.placeholder) == num_images:
                return text
        # The template takes no image parts, or none in one of these roles. They can pass as text.
        return render(markers.whole)

    def from_rendered(self, text: str, messages: Sequence[Message]) -> Prompt:
        """`text` is what the template made of `messages`. Only its own markers become ids."""
        if not (images := [image for message in messages for image in message.images]):
            return self._chat_prompt(self.tokenizer.encode(text), text, "messages", messages)
        assert self.image_markers
        if len(texts := text.split(self.image_markers.placeholder)) != len(images) + 1:
            raise InputError("messages: the chat template leaves out or repeats one with an image")
        tokens, placed = encode_with_images(
            self.tokenizer, texts, images, self.image_markers, self.chat_needs_bos
        )
        return replace(self._chat_prompt(tokens, text, "messages", messages), images=placed)

    def from_texts_and_images(self, texts: Sequence[str], images: Sequence[Image]) -> Prompt:
        """A raw prompt, with an image between each two of `texts`."""
        markers = self.image_markers
        assert markers
        check_length(*texts)
        first, *middle, last = texts
        middle = [markers.closing + text + markers.opening for text in middle]
        framed = [first + markers.opening, *middle, markers.closing + last]
        tokens, placed = encode_with_images(self.tokenizer, framed, images, markers, True)
        return Prompt(tokens, markers.whole.join(texts), images=placed)

    def from_infill(
        self,
        prefix: str,
        suffix: str,
        extra: Sequence[tuple[str, str]] = (),  # other files: name and text, oldest first
        max_tokens: int = sys.maxsize,
    ) -> Prompt:
        if not self.can_infill:
            raise NoInfillMarkers
        # Requests name neither the repository nor the file. These stand-ins are llama-server's.
        names = ("myproject", "filename") if extra else ()
        return self._infill_prompt(Infill(prefix, suffix, extra, *names), "infill", max_tokens)

    def from_text(self, text: str) -> Prompt:
        """Text in a known format is put into the model's own; any other runs as written."""
        check_length(text)
        with one_per_owner(len(text)):
            found = parse_infill(text)  # first, since the code around a gap may hold anything
            conversation = None if found else parse_chat(text)
        if found:
            name, infill = found
            return replace(self._infill_prompt(infill, f"infill:{name}"), reading=infill)
        if conversation is None:
            return self.from_raw_text(text)
        messages = [turn.message for turn in conversation.turns]
        text = self.render(messages)
        if as_written := self._if_already_right(conversation, text):
            text, tokens = as_written, self.tokenizer.with_bos(self.tokenizer.encode(as_written))
        else:
            tokens = self.tokenizer.encode(text)
        prompt = self._chat_prompt(tokens, text, conversation.format, messages)
        return replace(prompt, reading=conversation)

    def _infill_prompt(
        self, infill: Infill, format_name: str, max_tokens: int = sys.maxsize
    ) -> Prompt:
        if self.infiller:
            tokens = self.infiller.encode(infill, max_tokens)
            return Prompt(tokens, self.tokenizer.decode(tokens), format_name)
        tokenizer = self.tokenizer
        text = infill.prefix or "\n"  # at the top of a file, the model still needs a token
        tokens = tokenizer.encode_unparsed(text)
        if len(tokens) > (room := max(max_tokens - len(tokenizer.with_bos([])), 1)):
            tokens = tokens[-room:]
            text = tokenizer.decode(tokens)
        return Prompt(tokenizer.with_bos(tokens), text, format_name)

    def _if_already_right(self, conversation: Conversation, rendered: str) -> str | None:
        """The client's own text, if the template agrees with it on all but the system turn.

        That is where templates add things, such as a default persona or the date, which a prompt
        that has been through the template once must not gain again.
        """
        turns = conversation.turns
        parts = [turn.opener + self.tokenizer.quote(turn.message.content) for turn in turns]
        dialog = parts[1:] if turns[0].message.role == "system" else parts
        if not rendered.endswith("".join(dialog).removeprefix(conversation.bos)):
            return None
        written = "".join(parts)
        # A system turn that differs only in whitespace is the client's own spelling of it.
        is_misspaced = written != rendered and _squeeze(written) == _squeeze(rendered)
        return None if is_misspaced else written

    def _chat_prompt(
        self, tokens: list[int], text: str, format_name: str, messages: Sequence[Message]
    ) -> Prompt:
        expects_space = self.tokenizer.adds_space or not text[-1:].isspace()
        drop_first_space = expects_space and not open_turn(messages)
        if self.chat_needs_bos:
            tokens = self.tokenizer.with_bos(tokens)
        stops, is_after_tool = self.template.stops, messages[-1].role == "tool"
        return Prompt(tokens, unquote(text), format_name, drop_first_space, stops, is_after_tool)


def _squeeze(text: str) -> str:
    return "".join(text.split())
