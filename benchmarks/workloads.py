"""The workloads: which requests each sends, what makes a run valid, and how it is scored."""

import functools
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from typing import Literal

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from benchmarks import BenchmarkError
from benchmarks.assets import (
    COMPACT_FILES,
    DENSE_FILES,
    HERE,
    HYBRID_FILE,
    LARGE_FILE,
    MEDIUM,
    MIXTURE_FILES,
    ONE_TYPE_FILES,
    SMALL,
    SMALL_FILES,
    File,
    Model,
)
from benchmarks.client import Reply, Request

FIRST_PLAIN_ID = 1000  # past the special tokens and the single bytes
CHANCE_MATCH_TOKENS = 1  # two random prompts may begin alike
CHANCE_DRAFT_SHARE = 0.02  # of the replies' tokens; sampled text repeats itself now and then


@dataclass(frozen=True)
class Rival:
    """What a workload is compared with: llama-server with the fastest of `flags`.

    If `flags` is empty, the rival is our own server on one rank, with the threads of one stage.
    """

    target: float  # the least ratio of our score to the rival's
    flags: tuple[str, ...] = ("-np 1 -fa on", "-np 1 -fa off")
    name: str = ""  # where a workload has several


@dataclass(frozen=True, kw_only=True)
class Workload:
    """A pattern of requests. Its score is in tokens per second; `timed` says which tokens count.

    decode: the reply's, after the first one arrived
    prefill: the prompt's, until the first token arrived
    batch: all the replies', from the first request to the last token
    """

    name: str
    timed: Literal["decode", "prefill", "batch"]
    rivals: tuple[Rival, ...] = ()
    target_share: float | None = None  # of the machine's limit; reaching it also meets the target
    files: tuple[File, ...] = SMALL_FILES
    num_clients: int = 1
    num_shared_tokens: int = 0  # the prefix common to all clients
    is_prefix_warm: bool = False  # then all runs share it, and the warm-up computes it
    num_own_tokens: int
    num_reply_tokens: int
    num_ranks: int = 1  # of one thread each, if there are several
    num_stages: int = 1
    num_turns: int = 1  # in each round; brief runs are noisier, and cheap to repeat

    @property
    def num_prompt_tokens(self) -> int:
        return self.num_shared_tokens + self.num_own_tokens

    def warm_up(self, model: Model) -> list[Request]:
        """Return a short version of the requests, one for every client."""
        brief = Workload(
            name=self.name,
            timed=self.timed,
            num_clients=self.num_clients,
            num_shared_tokens=self.num_shared_tokens if self.is_prefix_warm else 0,
            is_prefix_warm=self.is_prefix_warm,
            num_own_tokens=min(self.num_own_tokens, 128 // self.num_clients),
            num_reply_tokens=4,
        )
        return brief.requests(model, "warm-up")

    def requests(self, model: Model, seed: str) -> list[Request]:
        rng = random.Random(f"{self.name} {seed}")
        ids = range(FIRST_PLAIN_ID, model.vocab_size)
        shared_rng = random.Random(self.name) if self.is_prefix_warm else rng
        shared = shared_rng.choices(ids, k=self.num_shared_tokens)
        return [
            Request(
                prompt=shared + rng.choices(ids, k=self.num_own_tokens),
                num_tokens=self.num_reply_tokens,
                seed=rng.getrandbits(31),
            )
            for _ in range(self.num_clients)
        ]

    def check(self, replies: Sequence[Reply]) -> None:
        """Refuse a run in which the server did less work than was asked."""
        lengths = [reply.num_tokens for reply in replies]
        if set(lengths) != {self.num_reply_tokens}:
            raise BenchmarkError(f"asked for {self.num_reply_tokens} tokens, but got {lengths}")
        cached = [reply.num_cached_tokens for reply in replies]
        left_over = 0 if self.is_prefix_warm else min(cached)
        if max(left_over, max(cached) - self.num_shared_tokens) > CHANCE_MATCH_TOKENS:
            raise BenchmarkError(f"the prompts were not cold: cache_n was {cached}")

    def was_helped_by_drafts(self, replies: Sequence[Reply]) -> bool:
        """Whether more draft tokens were accepted than chance explains."""
        num_accepted = sum(reply.num_accepted for reply in replies)
        return num_accepted > CHANCE_DRAFT_SHARE * sum(reply.num_tokens for reply in replies)

    def score(self, replies: Sequence[Reply]) -> float:
        if self.timed == "batch":
            return sum(reply.num_tokens for reply in replies) / span_s(replies)
        (reply,) = replies
        if self.timed == "prefill":
            return self.num_prompt_tokens / (reply.first_s - reply.sent_s)
        return reply.decode_rate


class Edit(Workload):
    """Return a source file with one small change. Here speculation is what is measured."""

    SOURCE = (HERE / "edit_source.txt").read_text()
    EDITED = SOURCE.replace("self.capacity = 100", "self.capacity = 250")
    # A model this small keeps to the task only if the start of its reply is prefilled.
    PROMPT = (
        f"<|im_start|>user\n```python\n{SOURCE}```\n\n"
        "Increase the capacity to 250, and return the whole file.<|im_end|>\n"
        "<|im_start|>assistant\nHere is the updated code with self.capacity = 250:\n\n```python\n"
    )
    LEAST_LIKENESS = 0.9  # by lines

    def requests(self, model: Model, seed: str) -> list[Request]:
        fields = {"temperature": 0, "cache_prompt": False}
        return [Request(tokenize(self.PROMPT), self.num_reply_tokens, 0, fields=fields)]

    def check(self, replies: Sequence[Reply]) -> None:
        super().check(replies)
        (reply,) = replies
        likeness = SequenceMatcher(None, self.EDITED.splitlines(), reply.text.splitlines()).ratio()
        if likeness < self.LEAST_LIKENESS:
            raise BenchmarkError(f"the reply is only {likeness:.0%} like the file:\n{reply.text}")

    def was_helped_by_drafts(self, replies: Sequence[Reply]) -> bool:
        return False


def span_s(replies: Sequence[Reply]) -> float:
    return max(reply.last_s for reply in replies) - min(reply.sent_s for reply in replies)


@functools.cache
def tokenize(text: str) -> list[int]:
    return list(Tokenizer.from_file(hf_hub_download(SMALL, "tokenizer.json")).encode(text).ids)


# The fastest of some thirty settings of llama-server's five kinds of n-gram speculation.
_MAP = "--spec-type ngram-map-k4v --spec-ngram-map-k4v-size-n 8 --spec-ngram-map-k4v-size-m 31"
_SIMPLE = "--spec-type ngram-simple --spec-ngram-simple-size-m 31"
_NGRAMS = (f"-np 1 -fa off {_MAP}", f"-np 1 -fa on {_MAP}", f"-np 1 -fa off {_SIMPLE}")
_SOLO = Workload(
    name="solo",
    timed="decode",
    rivals=(Rival(1.3),),
    target_share=0.85,
    files=DENSE_FILES,
    num_own_tokens=16,
    num_reply_tokens=64,
    num_turns=2,
)
_ALL = [
    _SOLO,
    replace(_SOLO, name="deep", files=SMALL_FILES, num_shared_tokens=2032, is_prefix_warm=True),
    Workload(
        name="prefill",
        timed="prefill",
        rivals=(Rival(1.3, ("-np 1 -fa on", "-np 1 -fa on -ub 256", "-np 1 -fa off")),),
        target_share=0.85,
        files=DENSE_FILES,
        num_own_tokens=1024,
        num_reply_tokens=1,
    ),
    Workload(
        name="crowd",
        timed="batch",
        rivals=(Rival(1.6, ("-np 16 -fa on", "-np 16 -fa off", "-np 16 -fa on -kvu")),),
        target_share=0.75,
        num_clients=16,
        num_own_tokens=64,
        num_reply_tokens=64,
    ),
    Workload(
        name="team",
        timed="batch",
        # Each of llama-server's slots computes the prefix for itself, so fewer can be faster.
        rivals=(Rival(1.6, ("-np 1 -fa on", "-np 1 -fa off", "-np 2 -fa on", "-np 2 -fa off")),),
        num_clients=8,
        num_shared_tokens=768,
        num_own_tokens=32,
        num_reply_tokens=32,
    ),
    Edit(
        name="edit",
        timed="decode",
        rivals=(Rival(2.0, ("",), "defaults"), Rival(1.0, _NGRAMS, "n-grams")),
        num_own_tokens=424,
        num_reply_tokens=372,  # the edited file, to its last character
    ),
    replace(
        _SOLO,
        name="two_ranks",
        rivals=(Rival(0.85, ()),),
        target_share=None,
        files=(File(MEDIUM, "bf16"),),
        num_ranks=2,
    ),
    Workload(
        name="two_stages",
        timed="batch",
        rivals=(Rival(1.6, ()),),
        files=(File(MEDIUM, "bf16"), File(MEDIUM, "Q4_0"), LARGE_FILE),
        num_clients=16,
        num_own_tokens=64,
        num_reply_tokens=64,
        num_ranks=2,
        num_stages=2,
    ),
]
WORKLOADS = {workload.name: workload for workload in _ALL}


def _on_other_files(prefix: str, files: tuple[File, ...], **targets: float) -> Iterator[Workload]:
    for name, target in targets.items():
        dense = WORKLOADS[name]
        rivals = tuple(replace(rival, target=target) for rival in dense.rivals)
        yield replace(dense, name=f"{prefix}_{name}", files=files, rivals=rivals, target_share=None)


_OTHERS = [
    *_on_other_files("moe", MIXTURE_FILES, solo=1.4, prefill=1.8, crowd=2.0),
    *_on_other_files("compact", COMPACT_FILES, solo=1.4, prefill=1.8),
    *_on_other_files("types", ONE_TYPE_FILES, solo=1.0),
    *(
        replace(w, num_own_tokens=256)
        for w in _on_other_files("types", ONE_TYPE_FILES, prefill=1.0)
    ),
    *_on_other_files(
        "hybrid", (HYBRID_FILE,), solo=1.4, deep=1.4, prefill=1.8, crowd=2.0, team=2.0
    ),
]
WORKLOADS |= {workload.name: workload for workload in _OTHERS}
