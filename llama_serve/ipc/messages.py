"""The messages between the API server and rank 0's engine, or a transformers worker.

The engine sends Start, then a Load for each local model that loads at the start, which the API
server answers with Loaded or Failed, then a Ready for each decoder. From there on the API server
sends Job and Cancel, and the engine sends one Outputs per step. Both processes end when the pipe
closes. For a graceful shutdown, the engine sends Drain, and closes the pipe when the API server
answers Drained.

To load a model later, the API server sends Locate, and for a decoder then Open, one at a time.
Close unloads a decoder. Each of the three gets an Answer.

A transformers worker gets its model's Start and Load from the API server. It answers with
Vocabulary and then Ready, or with Failed. From there on it exchanges the engine's messages.
"""

from typing import Literal

import msgspec

from llama_serve.config.settings import Settings

# A decoder runs on the ranks. Every other kind runs in a transformers worker.
Kind = Literal["decoder", "causal", "seq2seq", "embedding", "rerank"]


class IpcMessage(msgspec.Struct, frozen=True, tag=True, array_like=True):
    pass


class Sampling(msgspec.Struct, frozen=True):
    """Sampling parameters, applied in the order of these fields. The defaults change nothing."""

    logit_bias: dict[int, float] = {}  # -inf bans a token
    repeat_penalty: float = 1.0
    repeat_last_n: int = 64  # repeat_penalty looks this far back, into the prompt too; -1: all
    frequency_penalty: float = 0.0  # these two count generated tokens only
    presence_penalty: float = 0.0
    dry_multiplier: float = 0.0  # engine/sampling/dry.py
    dry_base: float = 1.75
    dry_allowed_length: int = 2
    dry_penalty_last_n: int = 64  # -1: all
    dry_sequence_breakers: tuple[str, ...] = ("\n", ":", '"', "*")
    temperature: float = 1.0  # 0: greedy
    top_n_sigma: float = -1.0  # off unless positive
    top_k: int = 0
    typical_p: float = 1.0
    top_p: float = 1.0
    min_p: float = 0.0
    xtc_probability: float = 0.0
    xtc_threshold: float = 0.1
    seed: int | None = None  # 0 <= seed < 2**64

    @property
    def has_dry(self) -> bool:
        return bool(self.dry_multiplier and self.dry_penalty_last_n) and self.dry_base >= 1


class DryBreakers(msgspec.Struct, frozen=True):
    """`dry_sequence_breakers` in a model's tokens."""

    bitmask: bytes  # of the tokens whose text holds a breaker, lowest bit first
    sequences: list[list[int]]  # the breakers that take several tokens


class Prefill(msgspec.Struct, frozen=True):
    """The start of a constrained reply, which the client wrote. The prompt ends with its text."""

    tokens: list[int]
    must_fit: bool  # Otherwise, one that the grammar rejects is taken for a preamble.


class ReasoningBudget(msgspec.Struct, frozen=True):
    max_tokens: int
    start: str  # the marker with which the reply may begin to reason; "" if its prompt has that
    end: str
    closing: list[int]  # the tokens that spell `end`


class PromptImage(msgspec.Struct, frozen=True):
    """An image in a job's prompt. Its rows, in order, replace the embeddings of its spans."""

    digest: bytes  # It names the rows, and is part of the prefix cache's hash.
    spans: list[tuple[int, int]]  # the first position of each run of rows, and one past its last
    grid: tuple[int, int] | None = (
        None  # for M-RoPE: the height and width, in rows, of its one span
    )


class Rows(msgspec.Struct, frozen=True, tag=True):
    """An image's embeddings, [tokens, hidden size], as the decoder's first layer reads them."""

    data: bytes
    dtype: Literal["float32", "bfloat16", "float16"]


class KeepRows(IpcMessage, frozen=True):
    model: int
    digest: bytes
    rows: Rows


class DropRows(IpcMessage, frozen=True):
    model: int
    digest: bytes


class Job(IpcMessage, frozen=True):
    """One prompt to continue. The API server has checked it against Ready's limits."""

    id: int
    prompt: list[int]  # not empty
    max_tokens: int  # with the prompt, at most max_seq_len; 0 only fills the cache
    sampling: Sampling = Sampling()
    stop_ids: frozenset[int] = frozenset()
    cache_prompt: bool = True
    grammar: str = ""  # in llguidance's form, from text/grammar/compile.py
    num_top_logprobs: int | None = None  # for each token; None: no logprobs at all
    score_prompt: bool = False  # give logprobs for the prompt's tokens too
    max_draft_tokens: int = 0  # per step; speculation never changes the reply
    model: int = 0  # the decoder's id. Those of the start are numbered in the order of their Loads.
    cache_salt: bytes = b""  # Only jobs with the same salt share the prefix cache.
    second_segment: int = 0  # index in `prompt` of a reranker's document, or of the embedded text
    follows_tool_result: bool = False  # as the prompt's last message; it ranks state snapshots
    reasoning_budget: ReasoningBudget | None = None
    min_tokens: int = 0  # `stop_ids` are banned until the reply has so many
    dry_breakers: DryBreakers | None = None  # set if `sampling.has_dry`
    prefill: Prefill | None = None  # The grammar goes on from there.
    reports_progress: bool = False  # send an Output for each prefill chunk, and on a preemption
    owner: str = ""  # The owners share a model fairly, in proportion to their weights.
    weight: float = 1.0
    priority: int = 0  # among its owner's jobs; the lowest goes first
    images: list[PromptImage] = []  # in the prompt's order; ipc/images.py says where their rows are

    @property
    def is_constrained(self) -> bool:
        return bool(self.grammar or self.reasoning_budget)


class Cancel(IpcMessage, frozen=True):
    """Abort a job, unless it has ended. Outputs that were already sent may still arrive."""

    id: int


class Logprobs(msgspec.Struct, frozen=True, array_like=True):
    """The raw logprobs at one position, before any bias, penalty, grammar or temperature."""

    logprob: float  # of the token at that position
    top: list[tuple[int, float]]  # the likeliest tokens, best first


class Output(msgspec.Struct, frozen=True, array_like=True):
    """What one step added to a job. One that adds nothing says that the job was preempted."""

    id: int
    tokens: list[int]  # on "stop", the last one is the stop id
    num_cached_tokens: int  # of the prompt
    elapsed_s: float  # since the job left the queue
    finish: Literal["stop", "length", "error"] | None = None
    error: str = ""
    logprobs: list[Logprobs] = []  # for `tokens`
    prompt_logprobs: list[Logprobs] = []  # in a job's first Output; the first token has none
    num_drafted: int = 0  # draft tokens tried; all of `tokens` but the last are accepted drafts
    vector: bytes = b""  # little-endian fp32: an embedding, or a reranker's one score
    num_processed: int = 0  # of the prompt. If set, the Output reports only that.

    @property
    def num_accepted(self) -> int:
        return max(len(self.tokens) - 1, 0)


class Occupancy(msgspec.Struct, frozen=True, array_like=True):
    """One model's requests and KV cache use."""

    num_running: int = 0
    num_waiting: int = 0
    num_kv_tokens: int = 0  # in the KV blocks that running jobs hold
    num_preemptions: int = 0  # since the start
    num_snapshot_misses: int = 0  # tokens recomputed for want of a state snapshot, likewise


class Outputs(IpcMessage, frozen=True):
    items: list[Output]
    occupancy: dict[int, Occupancy] = {}  # by model id; left out while it is unchanged


class Start(IpcMessage, frozen=True):
    settings: Settings


class TowerFiles(msgspec.Struct, frozen=True):
    path: str  # the model's own folder, or a GGUF mmproj file
    is_required: bool = False  # by --mmproj. Otherwise a model whose tower fails serves text alone.


class Load(IpcMessage, frozen=True):
    """The model's files are on disk: read its tokenizer and chat template."""

    name: str
    folder: str
    kind: Kind = "decoder"
    adapter_folder: str | None = None  # if --model names a LoRA adapter, whose base is in `folder`
    tower: TowerFiles | None = None  # a decoder's vision tower, for a transformers worker to run


class Loaded(IpcMessage, frozen=True):
    pass


class Failed(IpcMessage, frozen=True):
    reason: str
    lacks_room: bool = False  # Unloading another model may help.


class Drain(IpcMessage, frozen=True):
    """Admit no more requests, and give the running ones --shutdown_timeout to finish."""


class Drained(IpcMessage, frozen=True):
    """Every response has been sent in full."""


class Vocabulary(IpcMessage, frozen=True):
    """The tokenizer that a transformers worker has built, for the API server to use."""

    tokenizer_json: str
    prompts: dict[str, str] = {}  # by name: what to put before a text that is embedded
    default_prompt: str = ""  # one of those names
    pair_template: str = ""  # of a reranker that is asked in words: has {query}, then {document}


class Slice(msgspec.Struct, frozen=True):
    """One rank's part of a model."""

    rank: int
    stage: int
    device: str  # such as "cuda:1"
    layers: tuple[int, int]  # the first, and one past the last
    num_heads: tuple[int, int]  # the fewest and the most query heads in any of those layers
    weight_bytes: int
    kv_bytes: int  # when the cache is full


class Ready(IpcMessage, frozen=True):
    """Every rank has warmed up. These are the limits that jobs must keep to."""

    backend: str
    dtype: str
    num_ranks: int
    vocab_size: int  # the model's, which may differ from the tokenizer's
    max_seq_len: int
    trained_seq_len: int
    max_batch_size: int
    kv_cache_tokens: int
    quantization: str | None = None  # such as "Q4_K_M"
    num_stages: int = 1
    embedding_size: int = 0
    slices: list[Slice] = []  # of its ranks, in order; a transformers worker has none
    device: str = ""  # of a transformers worker
    num_state_slots: int = 0  # of a model with recurrent layers
    kv_dtype: str | None = None  # if it is not `dtype`
    is_on_all_ranks: bool = True


class Locate(IpcMessage, frozen=True):
    """Find or download a model's files, and decide where it runs. The Answer has a Load."""

    id: int
    settings: Settings


class Open(IpcMessage, frozen=True):
    """Load a decoder on the ranks, under a new model id. The Answer has a Ready."""

    id: int
    settings: Settings
    leaves_room: bool = False  # for the models that load on demand
    least_tokens: int = 0  # Fail for lack of room, rather than have a smaller KV cache than this.


Result = Load | Ready | Failed | None


class Answer(IpcMessage, frozen=True):
    id: int
    result: Result = None


class Close(IpcMessage, frozen=True):
    """Unload a decoder, which has no jobs left. The Answer comes when its memory is free."""

    id: int


ToEngine = Job | Cancel | KeepRows | DropRows | Loaded | Failed | Drained | Locate | Open | Close
ToApiServer = Start | Load | Ready | Outputs | Drain | Answer
ToWorker = Start | Load | Job | Cancel
FromWorker = Vocabulary | Ready | Failed | Outputs
