"""Holds replies to their grammars, with llguidance. Compiling happens beside the engine's loop."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from llama_serve.jobs import Job
from llama_serve.text.folder import ModelText


class Matcher:
    """One reply's place in its grammar. After a failure it bans every token."""

    def __init__(self, vocabulary: LLTokenizer, grammar: str) -> None:
        limits = LLParserLimits(verbose_errors=False)
        self._inner = LLMatcher(vocabulary, grammar, log_level=0, limits=limits)
        self._inner.compute_bitmask()  # The first mask is the slowest, and warms the others.

    @property
    def error(self) -> str:
        reason = self._inner.get_error().partition("\n")[0]
        return reason and f"the grammar cannot be followed: {reason}"

    def banned(self, vocab_size: int) -> NDArray[np.bool_]:
        bits = np.frombuffer(self._inner.compute_bitmask(), np.uint8)
        allowed = np.unpackbits(bits, count=vocab_size, bitorder="little").view(np.bool_)
        return ~allowed | self._inner.is_error()

    def accept(self, token: int) -> None:
        self._inner.consume_token(token)


class GrammarCompiler:
    """Jobs wait here until their grammars are ready. llguidance lets other threads run."""

    def __init__(self, read_text: Callable[[], ModelText], vocab_size: int) -> None:
        # Built on first use: a server that never sees a grammar need not hold a tokenizer twice.
        self._vocabulary = cache(lambda: _vocabulary(read_text(), vocab_size))
        self._vocabulary_lock = threading.Lock()
        self._threads = ThreadPoolExecutor(4, thread_name_prefix="grammar")
        self._pending: dict[int, tuple[Job, Future[Matcher]]] = {}

    @property
    def is_busy(self) -> bool:
        return bool(self._pending)

    def add(self, job: Job) -> None:
        self._pending[job.id] = job, self._threads.submit(self._compile, job.grammar)

    def remove(self, job_id: int) -> None:
        if entry := self._pending.pop(job_id, None):
            entry[1].cancel()

    def take_finished(self) -> list[tuple[Job, Matcher]]:
        done = [job_id for job_id, (_, future) in self._pending.items() if future.done()]
        return [(job, future.result()) for job, future in map(self._pending.pop, done)]

    def _compile(self, grammar: str) -> Matcher:
        with self._vocabulary_lock:
            vocabulary = self._vocabulary()
        return Matcher(vocabulary, grammar)


class _Spellings:
    """A tokenizer, in the shape that llguidance reads."""

    bos_token_id = None

    def __init__(self, text: ModelText, vocab_size: int) -> None:
        self._tokenizer = tokenizer = text.tokenizer
        self.tokens = [tokenizer.piece(token) for token in range(vocab_size)]
        self.end_ids = sorted(token for token in text.end_ids if token < vocab_size)
        self.eos_token_id = self.end_ids[0]
        special = tokenizer.marker_ids | text.end_ids
        self.special_token_ids = [token for token in special if token < vocab_size]

    def __call__(self, text: str) -> list[int]:
        """Tokens for text that a grammar forces, which goes on from what is already there."""
        return self._tokenizer.encode(self._tokenizer.quote(text))


def _vocabulary(text: ModelText, vocab_size: int) -> LLTokenizer:
    spellings = _Spellings(text, vocab_size)
    return LLTokenizer(TokenizerWrapper(spellings), eos_token=spellings.end_ids)
