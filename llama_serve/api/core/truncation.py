"""Fits a prompt to the context: cut as vLLM's `truncate_prompt_tokens` asks, or else refused."""

from dataclasses import replace
from typing import Literal, NamedTuple

from llama_serve.api.core.catalog import ServedModel
from llama_serve.api.core.options import check_context
from llama_serve.errors import InputError
from llama_serve.text.chat.prompts import Prompt


class Truncation(NamedTuple):
    num_kept: int | None = None  # -1 keeps what leaves room for the reply, and None keeps all.
    side: Literal["left", "right"] = "left"  # where tokens are dropped
    max_reply_tokens: int | None = None

    def fit(self, model: ServedModel, prompt: Prompt) -> Prompt:
        if len(tokens := self.fit_tokens(model, prompt.tokens)) == len(prompt.tokens):
            return prompt
        if prompt.images:
            raise InputError("truncate_prompt_tokens: it cannot cut a prompt that has images")
        return replace(prompt, tokens=tokens, text=model.text.tokenizer.decode(tokens))

    def fit_tokens(self, model: ServedModel, tokens: list[int]) -> list[int]:
        check_context(model, kept := self.cut(model, tokens))
        return kept

    def cut(self, model: ServedModel, tokens: list[int]) -> list[int]:
        if (count := self.num_kept) is not None:
            if count == -1:
                context = model.limits.max_seq_len  # Many clients ask for more than all of it.
                limits = self.max_reply_tokens or 1, model.settings.max_gen_len or context
                count = context - min(*limits, context // 2)
            if count < 1:
                raise InputError("truncate_prompt_tokens: it would leave nothing of the prompt")
            tokens = tokens[-count:] if self.side == "left" else tokens[:count]
        return tokens
