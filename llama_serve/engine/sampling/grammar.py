"""Structured output: llguidance token masks, from grammars compiled in background threads."""

import threading
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from llama_serve.engine.fair_queue import FairQueue
from llama_serve.engine.sampling.constraint import Constraint
from llama_serve.engine.sampling.masks import Mask, PendingMask
from llama_serve.engine.sampling.reasoning_budget import BudgetConstraint
from llama_serve.ipc.messages import Job, Prefill
from llama_serve.text.grammar.parser_limits import PARSER_LIMITS, describe_failure
from llama_serve.text.load import ModelText

# For the compiling threads. The API server has already compiled each grammar on a far smaller
# stack, so none can overflow this one.
STACK_BYTES = 256 << 20
SECONDS_PER_CHAR = 1e-6  # a guess at the time to compile, which only puts small grammars first
THREADS_PER_OWNER = 4  # There is one more in all, since a compilation cannot be interrupted.


class Matcher:
    """A Constraint: one request's position in its grammar. After an error it bans every token."""

    def __init__(
        self, vocabulary: LLTokenizer, grammar: str, prefill: Prefill | None = None
    ) -> None:
        self._inner = LLMatcher(vocabulary, grammar, log_level=0, limits=PARSER_LIMITS)
        self._num_words = -(-vocabulary.vocab_size // 32)  # of a mask
        self._refusal = ""
        if prefill and not self._inner.is_error():
            if self._inner.validate_tokens(prefill.tokens) == len(prefill.tokens):
                self._inner.consume_tokens(prefill.tokens)
            elif prefill.must_fit:
                self._refusal = (
                    "messages: the prefill does not fit the schema, or its order of keys"
                )
        self._inner.compute_bitmask()  # Compute the slow first mask off the engine's thread.

    @property
    def error(self) -> str:
        reason = describe_failure(self._inner.get_error())
        return self._refusal or (reason and f"the grammar cannot be followed: {reason}")

    def allowed(self, draft_tokens: Sequence[int]) -> Mask | PendingMask:
        if self._refusal:
            return np.zeros(self._num_words, np.int32)
        inner = self._inner
        if draft_tokens:
            inner = inner.deep_copy()
            inner.consume_tokens(list(draft_tokens))
        return PendingMask(inner, self._num_words)

    def trim(self, draft: list[int]) -> list[int]:
        return draft and draft[: self._inner.validate_tokens(draft)]

    def accept(self, token: int) -> None:
        self._inner.consume_token(token)


class GrammarCompiler:
    """Holds jobs while threads compile their grammars. llguidance releases the GIL to compile.

    The owners share the threads by the time that their grammars have taken.
    """

    def __init__(self, text: ModelText, vocab_size: int) -> None:
        # Building the vocabulary holds the GIL. Done on first use, it would stall decoding.
        adapter = _TokenizerAdapter(text, vocab_size)
        self._vocabulary = LLTokenizer(TokenizerWrapper(adapter), eos_token=adapter.end_ids)
        self._pieces = adapter.tokens
        threading.stack_size(STACK_BYTES)
        self._threads = ThreadPoolExecutor(THREADS_PER_OWNER + 1, thread_name_prefix="grammar")
        self._pending: dict[int, tuple[Job, Future[Constraint]]] = {}
        self._lock = threading.Lock()  # for the two below, and for queued jobs in `_pending`
        self._queue = FairQueue()
        self._num_compiling: Counter[str] = Counter()  # by owner

    @property
    def is_busy(self) -> bool:
        return bool(self._pending)

    @property
    def num_jobs(self) -> int:
        return len(self._pending)

    def add(self, job: Job) -> None:
        with self._lock:
            self._pending[job.id] = job, Future()
            self._queue.add(job, len(job.grammar) * SECONDS_PER_CHAR)
        self._threads.submit(self._work)

    def _work(self) -> None:
        """Compile queued jobs, until every owner that has one is using all the threads it may."""
        while taken := self._take_next():
            (job, future), started_at = taken, time.perf_counter()
            try:
                future.set_result(self._compile(job))
            except BaseException as error:  # A panic in llguidance is not an Exception.
                future.set_exception(error)
            with self._lock:
                self._num_compiling -= Counter([job.owner])
                self._queue.charge(job, time.perf_counter() - started_at)

    def _take_next(self) -> tuple[Job, Future[Constraint]] | None:
        with self._lock:
            counts = self._num_compiling
            jobs = [job for job in self._queue.heads() if counts[job.owner] < THREADS_PER_OWNER]
            if not jobs:
                return None
            job = min(jobs, key=lambda job: counts[job.owner] / job.weight)
            self._queue.remove(job.id)
            counts[job.owner] += 1
            return self._pending[job.id]

    def _compile(self, job: Job) -> Constraint:
        grammar = Matcher(self._vocabulary, job.grammar, job.prefill) if job.grammar else None
        if job.reasoning_budget:
            return BudgetConstraint(job.reasoning_budget, self._pieces, grammar)
        assert grammar
        return grammar

    def remove(self, job_id: int) -> None:
        with self._lock:
            self._pending.pop(job_id, None)
            self._queue.remove(job_id)

    def take_finished(self) -> list[tuple[Job, Constraint]]:
        done = [job_id for job_id, (_, future) in self._pending.items() if future.done()]
        return [(job, future.result()) for job, future in map(self._pending.pop, done)]


class _TokenizerAdapter:
    """Presents our tokenizer through the interface that llguidance's TokenizerWrapper reads."""

    bos_token_id = None

    def __init__(self, text: ModelText, vocab_size: int) -> None:
        self._tokenizer = tokenizer = text.tokenizer
        # llguidance needs an end token, so add a spare one for a model that has none.
        self.tokens = [*map(tokenizer.piece, range(vocab_size)), b"<end>"]
        self.end_ids = sorted(token for token in text.end_ids if token < vocab_size) or [vocab_size]
        self.eos_token_id = self.end_ids[0]
        markers = {token for token in tokenizer.marker_ids if token < vocab_size}
        self.special_token_ids = sorted({*markers, *self.end_ids, vocab_size})
        self._byte_ids = {p[0]: token for token, p in enumerate(self.tokens) if len(p) == 1}
        # sentencepiece prepends a space to a text, so forced text is encoded after a line break.
        self._guard = "\n" if tokenizer.adds_space else ""
        self._guard_length = len(tokenizer.encode(self._guard))

    def __call__(self, text: str) -> list[int]:
        """Tokenize text that a grammar forces. The tokens must decode to exactly that text."""
        tokenizer = self._tokenizer
        tokens = tokenizer.encode(self._guard + tokenizer.quote(text))[self._guard_length :]
        if b"".join(map(tokenizer.piece, tokens)) == text.encode():
            return tokens
        return [self._byte_ids[byte] for byte in text.encode() if byte in self._byte_ids]
