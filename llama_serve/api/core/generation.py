"""The one path from a prompt to a reply, which every dialect renders in its own shape.

It decodes the engine's tokens, ends the reply at a stop string, and keeps the counts and times,
which go to the request's meter and to the model's metrics.
"""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple, Protocol

import msgspec

from llama_serve.api.core.catalog import ServedModel
from llama_serve.api.core.engine_client import POLL_S
from llama_serve.api.core.meter import JobProgress, current_meter
from llama_serve.api.core.options import Extras, Options, make_job
from llama_serve.api.http.errors import ApiError, ClientGoneError, GenerationError
from llama_serve.api.http.waitress import current_client
from llama_serve.ipc.messages import Logprobs, Output, Sampling
from llama_serve.text.chat.prompts import Prompt
from llama_serve.text.tokenizers.detokenizer import Detokenizer
from llama_serve.text.tokenizers.stops import StopMatcher


class Delta(NamedTuple):
    """What is new in a reply. The text lags behind the tokens while it is held back."""

    text: str
    tokens: list[int]
    logprobs: list[Logprobs]  # one per token, if they were asked for
    progress: dict[str, int] | None = None  # llama-server's `prompt_progress`. It comes alone.


class Cutoff(Protocol):
    """Ends a reply early, for a reason other than a stop string."""

    is_reached: bool

    def add(self, text: str) -> str:
        """Take more of the reply's text, and return the part that is sure to be kept."""

    def flush(self) -> str: ...


class Generation:
    """One reply. The constructor validates and admits the request; streaming submits its job."""

    def __init__(
        self,
        model: ServedModel,
        prompt: Prompt,
        options: Options,
        defaults: Sampling,
        extras: Extras = Extras(),  # noqa: B008
        cutoff: Cutoff | None = None,
    ) -> None:
        self.model = model
        self.prompt = prompt
        self.options = options
        self.meter = meter = current_meter()
        job = make_job(model, prompt.tokens, options, defaults, extras)
        self.job = msgspec.structs.replace(
            job,
            cache_salt=meter.cache_salt,
            follows_tool_result=prompt.follows_tool_result,
            owner=meter.caller.owner,
            weight=meter.caller.weight,
            reports_progress=True,
            images=[image.describe() for image in prompt.images],
        )
        self.progress = JobProgress(len(job.prompt), repeats_prompt=bool(extras.choice))
        self._shows_progress = job.reports_progress  # to the client
        # As in `usage`, a prompt counts once, however many choices follow from it.
        self.num_charged_prompt_tokens = 0 if extras.choice else len(job.prompt)
        self.tokens: list[int] = []  # up to and including the one that ended the reply
        self.logprobs: list[Logprobs] = []
        self.prompt_logprobs: list[Logprobs] = []  # filled in before the first Delta
        self.stop_type: Literal["eos", "word", "limit"] | None = None
        self.stopping_word = ""
        self.num_cached_tokens = 0
        self.client = current_client()
        self._texts: list[str] = []
        self._first: Output | None = None
        self._elapsed_s = self._ttft_s = self.encoding_s = 0.0
        self._num_drafted = self._num_accepted = 0
        self._num_sent = 0, 0  # the texts and the tokens that Deltas have carried
        self._num_charged_tokens = 0
        tokenizer = model.text.tokenizer
        self._detokenizer = Detokenizer(tokenizer, prompt.drop_first_space, extras.shown_markers)
        self._stops = StopMatcher([*options.stops, *prompt.stops])
        self._cutoff = cutoff
        meter.admit(self.num_charged_prompt_tokens, job.max_tokens)

    @property
    def text(self) -> str:
        return "".join(self._texts)

    @property
    def has_begun(self) -> bool:
        return self._first is not None

    def check(self) -> None:
        """Raise if the request must end."""
        if self.client.is_gone():
            raise ClientGoneError
        self.meter.check()

    def run(self) -> None:
        run_all([self])

    def stream(self, ping_s: float | None = None) -> Iterator[Delta]:
        """With `ping_s`, a silence that long yields an empty Delta."""
        return (delta for _, delta in stream_all([self], ping_s) if ping_s or any(delta))

    def take(self, outputs: Sequence[Output]) -> Iterator[Delta]:
        """Consume the engine's outputs, and yield what is new.

        One step gives a Delta for each of its tokens, since llama-server's clients count events.
        Several steps at once give one Delta. A client with much left to read gets none until it has
        caught up or the reply ends, and its tokens are charged all the same.
        """
        self._note_progress(outputs)
        if self._first is None and self._shows_progress:
            yield from self._report_progress(outputs)
        if not (outputs := [output for output in outputs if output.tokens or output.finish]):
            return
        if self._first is None:
            self._first, self.prompt_logprobs = outputs[0], outputs[0].prompt_logprobs
            self.num_cached_tokens = outputs[0].num_cached_tokens
            self._ttft_s = time.monotonic() - self.meter.started_at
            self.meter.add(self.num_charged_prompt_tokens, 0)
            self.model.metrics.watch(self.timings)
        is_held = self.client.is_behind() and not outputs[-1].finish
        for output in outputs:
            self._elapsed_s = output.elapsed_s
            if output.num_drafted:
                self._num_drafted += output.num_drafted
                self._num_accepted += output.num_accepted
            for index, token in enumerate(output.tokens):
                if index and len(outputs) == 1 and not is_held:
                    yield self._next_delta()
                self.logprobs += output.logprobs[index : index + 1]
                self._add_token(token)
                if self.stop_type:
                    yield self._next_delta()
                    return
            if output.finish in ("stop", "length"):
                self._finish(output.finish)
        if is_held:
            self._charge()
        else:
            yield self._next_delta()

    def _note_progress(self, outputs: Sequence[Output]) -> None:
        progress, newest = self.progress, outputs[-1]
        if progress.began_at is None:
            progress.began_at = time.monotonic() - newest.elapsed_s
        if newest.tokens or newest.finish:
            progress.state, progress.num_processed = "decoding", progress.num_prompt_tokens
        elif newest.num_processed:
            progress.state = "prefill"
            # After a preemption, the engine computes the reply so far as well.
            num_processed = min(newest.num_processed, progress.num_prompt_tokens)
            progress.num_processed = max(progress.num_processed, num_processed)
        else:
            progress.state = "queued"  # It was preempted.

    def _report_progress(self, outputs: Sequence[Output]) -> Iterator[Delta]:
        """Report the newest prefill chunk. The first token comes with the last one."""
        newest = next((output for output in outputs if output.tokens or output.finish), outputs[-1])
        if not (newest.tokens or newest.finish or newest.num_processed):
            return
        progress = {
            "total": len(self.job.prompt),
            "cache": newest.num_cached_tokens,
            "processed": newest.num_processed or len(self.job.prompt),
            "time_ms": round(1000 * newest.elapsed_s),
        }
        yield Delta("", [], [], progress)

    def _charge(self) -> None:
        self.meter.add(0, len(self.tokens) - self._num_charged_tokens)
        self._num_charged_tokens = len(self.tokens)

    def _next_delta(self) -> Delta:
        self._charge()
        num_texts, num_tokens = self._num_sent
        self._num_sent = len(self._texts), len(self.tokens)
        text = "".join(self._texts[num_texts:])
        return Delta(text, self.tokens[num_tokens:], self.logprobs[num_tokens:])

    def _add_token(self, token: int) -> None:
        self.tokens.append(token)
        if token not in self.job.stop_ids:
            text = self._detokenizer.add(token)
            may_stop = len(self.tokens) > self.job.min_tokens
            self._add_text(self._stops.add(text) if may_stop else text)
        if self._cutoff and self._cutoff.is_reached:
            self.stop_type = "limit"
        elif self._stops.found:
            self._end("word", self._stops.found)

    def _finish(self, finish: str) -> None:
        self._add_text(self._stops.add(self._detokenizer.flush()) + self._stops.flush())
        if finish == "length":
            self._end("limit")
        elif self.tokens[-1] in self.model.text.end_ids:
            self._end("eos")
        else:  # one of `stop_token_ids`, or a stop string that names a control token
            self._end("word", self.model.text.tokenizer.decode(self.tokens[-1:]))

    def _add_text(self, text: str) -> None:
        self._texts.append(self._cutoff.add(text) if self._cutoff else text)

    def _end(self, stop_type: Literal["eos", "word", "limit"], word: str = "") -> None:
        self.stop_type, self.stopping_word = stop_type, word
        if self._cutoff and not self._cutoff.is_reached:
            self._texts.append(self._cutoff.flush())

    def timings(self) -> dict[str, float]:
        """llama-server's `timings`. The time for images and the first token counts as prefill."""
        assert self._first is not None
        num_computed = len(self.prompt.tokens) - self.num_cached_tokens
        num_decoded = max(len(self.tokens) - len(self._first.tokens), 0)
        drafts = {"draft_n": self._num_drafted, "draft_n_accepted": self._num_accepted}
        return {
            "cache_n": self.num_cached_tokens,
            "prompt_n": num_computed,
            **_rates("prompt", num_computed, self.encoding_s + self._first.elapsed_s),
            "predicted_n": len(self.tokens),
            **_rates("predicted", num_decoded, self._elapsed_s - self._first.elapsed_s),
            **(drafts if self._num_drafted else {}),
        }

    def add_to_metrics(self) -> None:
        if self.has_begun:
            timings = self.timings() | {"ttft_ms": 1000 * self._ttft_s}
            self.model.metrics.count(timings, self.timings)
            if self.num_charged_prompt_tokens:
                self.meter.timings.append(timings)


def stream_all(
    generations: Sequence[Generation], ping_s: float | None = None
) -> Iterator[tuple[int, Delta]]:
    """Run one request's generations together, and yield each Delta with its generation's index.

    A generation has its `stop_type` from its last Delta on, which may be empty.
    """
    first = generations[0]
    first.meter.jobs = [generation.progress for generation in generations]
    with _accounted(generations), contextlib.ExitStack() as held:
        if images := [placed.image for each in generations for placed in each.prompt.images]:
            assert first.model.vision
            wait = held.enter_context(first.model.vision.rows.hold(images, first.job.owner))
            with first.model.link.counting_as_queued(first.model.index):
                yield from _await_rows(generations, wait, ping_s)
        yield from _stream_jobs(generations, ping_s)


def _await_rows(
    generations: Sequence[Generation], wait: Callable[[float], bool], ping_s: float | None
) -> Iterator[tuple[int, Delta]]:
    began_at = heard_at = time.monotonic()
    while not wait(POLL_S):
        generations[0].check()
        if ping_s and time.monotonic() - heard_at > ping_s:
            yield 0, Delta("", [], [])
            heard_at = time.monotonic()
    for generation in generations:
        generation.encoding_s = time.monotonic() - began_at


def _stream_jobs(
    generations: Sequence[Generation], ping_s: float | None
) -> Iterator[tuple[int, Delta]]:
    first, heard_at = generations[0], time.monotonic()
    with first.model.link.submit([generation.job for generation in generations]) as handle:
        while handle.unfinished:
            first.check()
            for index, outputs in handle.take().items():
                generation = generations[index]
                for delta in generation.take(outputs):
                    if generation.stop_type:
                        generation.progress.state = "finished"
                        handle.cancel(index)  # free the engine before waiting on the client
                        if all(each.stop_type for each in generations):
                            _settle(generations)  # Charge before the client sees the end.
                    if generation.stop_type or any(delta):
                        yield index, delta
                        heard_at = time.monotonic()
                if outputs[-1].finish == "error" and not generation.stop_type:
                    raise GenerationError(outputs[-1].error, bool(generation.job.grammar))
                if outputs[-1].tokens:  # They may be held back from a client that is behind.
                    heard_at = time.monotonic()
            if ping_s and time.monotonic() - heard_at > ping_s:
                yield 0, Delta("", [], [])
                heard_at = time.monotonic()


def run_all(generations: Sequence[Generation]) -> None:
    for _ in stream_all(generations):
        pass


@contextlib.contextmanager
def _accounted(generations: Sequence[Generation]) -> Iterator[None]:
    first = generations[0]
    try:
        yield
    except BaseException as error:
        first.meter.break_off(error)
        waiting = [g for g in generations if g.num_charged_prompt_tokens and not g.has_begun]
        if first.client.is_gone():  # The engine may have done the prefill, so charge for it.
            first.meter.add(sum(each.num_charged_prompt_tokens for each in waiting), 0)
        elif first.meter.is_cancelled:
            first.meter.add(sum(each.progress.num_processed for each in waiting), 0)
        with contextlib.suppress(ApiError):  # The charge is kept; report the first error.
            _settle(generations)
        raise
    finally:
        first.meter.stop_type = first.stop_type
        first.model.metrics.queue_time.observe(first.meter.queue_s() or 0)
        for generation in generations:
            generation.add_to_metrics()


def _settle(generations: Sequence[Generation]) -> None:
    first = generations[0]
    first.meter.settle(first.model.name, [generation.text for generation in generations])


def _rates(phase: str, num_tokens: int, seconds: float) -> dict[str, float]:
    return {
        f"{phase}_ms": 1000 * seconds,
        f"{phase}_per_token_ms": 1000 * seconds / num_tokens if num_tokens else 0.0,
        f"{phase}_per_second": num_tokens / seconds if seconds > 0 else 0.0,
    }
