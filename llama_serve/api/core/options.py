"""The request fields that say how to generate, which the dialects share, and the Job they make.

The engine trusts a Job, so every bound is enforced here.
"""

import math
from collections.abc import Collection
from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta, Struct

from llama_serve.api.core.catalog import LocalModel, ServedModel
from llama_serve.api.core.dry_breakers import Breakers, find_breakers, read_breakers
from llama_serve.api.core.per_tokenizer import cached_per_tokenizer
from llama_serve.api.core.sampler_names import Samplers, keep_stages
from llama_serve.api.core.unsupported import refuse_unsupported, without_blanks
from llama_serve.api.http.admission import count_reply
from llama_serve.api.http.body import Json, read_body, validate
from llama_serve.api.http.errors import ContextOverflowError
from llama_serve.config.limits import (
    MAX_BIAS_TEXT_CHARS,
    MAX_BIAS_TEXTS,
    MAX_BIASES,
    MAX_STOP_CHARS,
    MAX_STOPS,
    MAX_TOP_LOGPROBS,
    check_limit,
)
from llama_serve.config.settings import (
    DryNumber,
    Fraction,
    Penalty,
    RepeatPenalty,
    Temperature,
    TopK,
    TopNSigma,
)
from llama_serve.config.settings import Window as Window
from llama_serve.errors import InputError
from llama_serve.ipc.messages import Job, Prefill, ReasoningBudget, Sampling
from llama_serve.text.tokenizers.base import Tokenizer

RANDOM_SEEDS = (-1, 2**32 - 1)
MIN_TEMPERATURE = 1e-5  # lower ones overflow in division, and count as 0
MAX_BIAS = 1e6

TokenLimit = Annotated[int, Meta(ge=-2)]  # llama-server's -1 and -2 set no limit
NumTopLogprobs = Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)]
Priority = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
Stop = Annotated[str, Meta(max_length=MAX_STOP_CHARS)]
Stops = Annotated[list[Stop], Meta(max_length=MAX_STOPS)]
_Bias = Annotated[float, Meta(le=MAX_BIAS)] | bool  # false bans the token
_BiasText = Annotated[str, Meta(max_length=MAX_BIAS_TEXT_CHARS)]
_BiasObject = Annotated[dict[_BiasText, _Bias], Meta(max_length=MAX_BIASES)]
_BiasPairs = Annotated[list[tuple[int | _BiasText, _Bias]], Meta(max_length=MAX_BIASES)]


class Options(Struct, kw_only=True):
    """The generation fields of a request. None stands for the default."""

    stream: bool = False
    return_tokens: bool = False
    cache_prompt: bool = True
    n_predict: TokenLimit | None = None
    max_completion_tokens: TokenLimit | None = None
    max_tokens: TokenLimit | None = None
    stop: Stop | Stops = []
    stop_token_ids: Annotated[list[int], Meta(max_length=MAX_STOPS)] = []
    min_tokens: Annotated[int, Meta(ge=0, lt=2**31)] = 0
    ignore_eos: bool = False
    logit_bias: _BiasObject | _BiasPairs = []
    repeat_penalty: RepeatPenalty | None = None
    repetition_penalty: RepeatPenalty | None = None  # vLLM's name for it
    repeat_last_n: Window | None = None
    penalty_last_n: Window | None = None  # Tabby's
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None
    dry_multiplier: DryNumber | None = None
    dry_base: DryNumber | None = None
    dry_allowed_length: Window | None = None
    dry_penalty_last_n: Window | None = None
    dry_sequence_breakers: Breakers | None = None
    temperature: Temperature | None = None
    top_n_sigma: TopNSigma | None = None
    typical_p: Fraction | None = None
    xtc_probability: Fraction | None = None
    xtc_threshold: DryNumber | None = None
    top_k: TopK | None = None
    top_p: Fraction | None = None
    min_p: Fraction | None = None
    samplers: Samplers | None = None
    seed: int = -1
    priority: Priority = 0  # vLLM's: the lowest goes first, among the owner's requests
    max_draft_tokens: int | None = msgspec.field(default=None, name="speculative.n_max")

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop

    @property
    def token_limit(self) -> int | None:
        asked = _first(self.n_predict, self.max_completion_tokens, self.max_tokens)
        return None if asked is None or asked < 0 else asked


class Extras(Struct, frozen=True, kw_only=True):
    """Generation settings that each dialect reads from fields of its own."""

    grammar: str = ""  # from text/grammar/compile.py
    num_top_logprobs: int | None = None  # None: no logprobs
    score_prompt: bool = False
    shown_markers: frozenset[int] = frozenset()  # control tokens to spell out in the reply
    reasoning_budget: ReasoningBudget | None = None
    prefill: Prefill | None = None
    reports_progress: bool = False
    choice: int = 0  # which of several replies to one prompt; each gets its own seed


_Request = TypeVar("_Request", bound=Options)
_Value = TypeVar("_Value")


def read_request(kind: type[_Request], body: Json | None = None) -> _Request:
    body = body or read_body()
    refuse_unsupported(body, honoured=kind.__struct_fields__)
    return validate(without_blanks(body), kind)


def make_job(
    model: ServedModel, prompt: list[int], options: Options, defaults: Sampling, extras: Extras
) -> Job:
    """Validate a request into a Job, whose id is set later. `defaults` are the dialect's."""
    limits, markers = model.limits, model.text.tokenizer.markers
    if not prompt:
        raise InputError("prompt: it is empty")
    check_context(model, prompt)
    check_token_ids(model, prompt, "prompt")

    room = limits.max_seq_len - len(prompt)
    if model.text.tokenizer.feeds_encoder:
        room = limits.max_seq_len  # The decoder has a context of its own.
        if extras.score_prompt:
            raise InputError("echo: an encoder-decoder model has no logprobs for its prompt")
    caps = [room, model.settings.max_gen_len, options.token_limit]
    max_tokens = min(cap for cap in caps if cap is not None)
    draft_caps = [model.settings.draft_tokens, options.max_draft_tokens]
    max_draft_tokens = max(min(cap for cap in draft_caps if cap is not None), 0)

    # A control token has no text in which a stop string could be found, so it stops by its id.
    stop_ids = model.text.end_ids | {markers[stop] for stop in options.stops if stop in markers}
    stop_ids = frozenset(token for token in stop_ids if token < limits.vocab_size)
    check_token_ids(model, options.stop_token_ids, "stop_token_ids")
    stop_ids |= {*options.stop_token_ids}
    sampling = _sampling(model, options, model.default_sampling(defaults))
    if sampling.seed is not None:
        sampling = msgspec.structs.replace(sampling, seed=(sampling.seed + extras.choice) % 2**64)
    for name in ("ignore_eos", "min_tokens"):
        if extras.grammar and getattr(options, name):
            raise InputError(f"{name}: a reply under a grammar or schema must be able to end")
    dry_breakers = None
    if sampling.has_dry:
        breakers = sampling.dry_sequence_breakers
        dry_breakers = find_breakers(model.text.tokenizer, limits.vocab_size, breakers)
    budget = extras.reasoning_budget
    if budget and budget.max_tokens + len(budget.closing) >= max_tokens:
        budget = None  # It would leave no room for an answer, and any constraint slows decoding.
    count_reply()
    return Job(
        0,
        prompt,
        max_tokens,
        sampling,
        stop_ids,
        cache_prompt=options.cache_prompt,
        grammar=extras.grammar,
        num_top_logprobs=extras.num_top_logprobs,
        score_prompt=extras.score_prompt,
        max_draft_tokens=max_draft_tokens,
        model=model.index,
        reasoning_budget=budget,
        min_tokens=options.min_tokens,
        dry_breakers=dry_breakers,
        prefill=extras.prefill,
        reports_progress=extras.reports_progress,
        priority=options.priority,
    )


def check_context(model: ServedModel, prompt: list[int]) -> None:
    if len(prompt) >= model.limits.max_seq_len:
        raise ContextOverflowError(len(prompt), model.limits.max_seq_len)


def check_token_ids(model: LocalModel, tokens: Collection[int], field: str) -> None:
    size = model.limits.vocab_size
    for token in tokens:
        if not 0 <= token < size:
            raise InputError(f"{field}: token id {token} is not in the vocabulary of {size}")


def _first(*values: _Value | None) -> _Value | None:
    return next((value for value in values if value is not None), None)


def _sampling(model: ServedModel, options: Options, defaults: Sampling) -> Sampling:
    asked = {name: getattr(options, name) for name in Sampling.__struct_fields__} | {
        "logit_bias": _logit_bias(model, options),
        "repeat_penalty": _first(options.repeat_penalty, options.repetition_penalty),
        "repeat_last_n": _first(options.repeat_last_n, options.penalty_last_n),
        "dry_sequence_breakers": None,
        "seed": None if options.seed in RANDOM_SEEDS else options.seed % 2**64,
    }
    sampling = msgspec.structs.replace(
        defaults, **{name: value for name, value in asked.items() if value is not None}
    )
    if options.samplers is not None:
        sampling = keep_stages(sampling, options.samplers)
    if sampling.has_dry and options.dry_sequence_breakers is not None:
        breakers = read_breakers(options.dry_sequence_breakers)
        sampling = msgspec.structs.replace(sampling, dry_sequence_breakers=breakers)
    return msgspec.structs.replace(
        sampling,
        temperature=sampling.temperature if sampling.temperature >= MIN_TEMPERATURE else 0.0,
        top_k=sampling.top_k if 0 < sampling.top_k < model.limits.vocab_size else 0,
    )


def _logit_bias(model: ServedModel, options: Options) -> dict[int, float]:
    given, vocab_size = options.logit_bias, model.limits.vocab_size
    # A JSON object's keys are strings even when they stand for ids.
    pairs = [(_id_or_text(key), given[key]) for key in given] if isinstance(given, dict) else given
    check_limit("logit_bias", sum(type(key) is str for key, _ in pairs), "texts", MAX_BIAS_TEXTS)
    biases: dict[int, float] = {}
    for key, bias in pairs:
        if bias is True:
            raise InputError("logit_bias: a bias is a number, or false to ban the token")
        tokens = [key] if isinstance(key, int) else _encode(model.text.tokenizer, key)
        biases |= dict.fromkeys(tokens, -math.inf if bias is False or bias < -MAX_BIAS else bias)
    check_token_ids(model, biases, "logit_bias")
    banned = [*(model.text.generation_config.suppress_tokens or ())]
    banned += model.text.end_ids if options.ignore_eos else ()
    biases |= {token: -math.inf for token in banned if 0 <= token < vocab_size}
    if sum(bias == -math.inf for bias in biases.values()) == vocab_size:
        raise InputError("logit_bias: it bans every token")
    return biases


@cached_per_tokenizer(MAX_BIAS_TEXTS)  # Each of a request's replies encodes the same texts.
def _encode(tokenizer: Tokenizer, text: str) -> list[int]:
    return tokenizer.encode(text)


def _id_or_text(key: str) -> int | str:
    try:
        return int(key)
    except ValueError:
        return key
