"""The one path from a prompt to a reply, which every dialect renders in its own shape.

It decodes the engine's tokens, ends the reply at a stop string, and keeps the counts and times.
"""

from collections.abc import Iterator
from contextlib import closing
from typing import Literal

import flask

from llama_serve.api.errors import ApiError
from llama_serve.api.model import ServedModel
from llama_serve.api.options import Options, make_job
from llama_serve.jobs import Output, Sampling
from llama_serve.text.detokenizer import Detokenizer
from llama_serve.text.prompts import Prompt
from llama_serve.text.stops import StopMatcher


class Generation:
    """Making one checks the request. Nothing reaches the engine until `stream` or `run`."""

    def __init__(
        self, model: ServedModel, prompt: Prompt, options: Options, defaults: Sampling
    ) -> None:
        self.model = model
        self.prompt = prompt
        self.options = options
        self.job = make_job(model, prompt.tokens, options, defaults)
        self.tokens: list[int] = []  # up to and including the one that ended the reply
        self.stop_type: Literal["eos", "word", "limit"] | None = None
        self.stopping_word = ""
        self.num_cached_tokens = 0
        self._texts: list[str] = []
        self._first: Output | None = None
        self._elapsed_s = 0.0
        self._detokenizer = Detokenizer(model.text.tokenizer, prompt.drop_first_space)
        self._stops = StopMatcher([*options.stops, *prompt.stops])
        self._is_abandoned = flask.request.environ["waitress.client_disconnected"]

    @property
    def text(self) -> str:
        return "".join(self._texts)

    def run(self) -> None:
        for _ in self.stream():
            pass

    def stream(self) -> Iterator[tuple[str, list[int]]]:
        """Yield all the text and tokens that are new. The text lags while it is held back."""
        with closing(self.model.link.run(self.job, self._is_abandoned)) as batches:
            for outputs in batches:
                num_texts, num_tokens = len(self._texts), len(self.tokens)
                for output in outputs:
                    self._take(output)
                    if self.stop_type:
                        batches.close()  # free the engine before waiting on the client
                        break
                text, tokens = "".join(self._texts[num_texts:]), self.tokens[num_tokens:]
                if text or tokens:
                    yield text, tokens
                if outputs[-1].finish == "error" and not self.stop_type:
                    raise ApiError(500, outputs[-1].error)

    def _take(self, output: Output) -> None:
        self._first = self._first or output
        self._elapsed_s = output.elapsed_s
        self.num_cached_tokens = output.num_cached_tokens
        for token in output.tokens:
            self.tokens.append(token)
            if token not in self.job.stop_ids:
                self._texts.append(self._stops.add(self._detokenizer.add(token)))
            if self._stops.found:
                self.stop_type, self.stopping_word = "word", self._stops.found
                return
        if output.finish in ("stop", "length"):
            self._texts.append(self._stops.add(self._detokenizer.flush()) + self._stops.flush())
            if output.finish == "length":
                self.stop_type = "limit"
            elif self.tokens[-1] in self.model.text.end_ids:
                self.stop_type = "eos"
            else:  # a stop string that names a control token
                self.stop_type = "word"
                self.stopping_word = self.model.text.tokenizer.decode(self.tokens[-1:])

    def timings(self) -> dict[str, float]:
        """In llama-server's terms. The first token comes out of the prompt's time."""
        assert self._first is not None
        num_computed = len(self.prompt.tokens) - self.num_cached_tokens
        num_decoded = max(len(self.tokens) - len(self._first.tokens), 0)
        return {
            "cache_n": self.num_cached_tokens,
            "prompt_n": num_computed,
            **_rates("prompt", num_computed, self._first.elapsed_s),
            "predicted_n": len(self.tokens),
            **_rates("predicted", num_decoded, self._elapsed_s - self._first.elapsed_s),
        }


def _rates(phase: str, num_tokens: int, seconds: float) -> dict[str, float]:
    return {
        f"{phase}_ms": 1000 * seconds,
        f"{phase}_per_token_ms": 1000 * seconds / num_tokens if num_tokens else 0.0,
        f"{phase}_per_second": num_tokens / seconds if seconds > 0 else 0.0,
    }
