"""The test cases of every op of `Backend`, on which each back end must agree with `reference`.

`llama-serve check` runs each row of CASES, and so do the tests, on every C++ build and in Triton's
interpreter. The start-up self-test makes cases of its own from the served model's layers.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from llama_serve.backends.attention_cases import ATTENTION_CASES
from llama_serve.backends.base import DRAW, AnyBackend
from llama_serve.backends.compare import (
    INT8_INPUTS_LIMIT,
    LIMITS,
    NUM_INPUTS,
    Bench,
    Case,
    add_images,
    capture,
    make_steps,
    rounds_activations,
    stored_as,
    to_host,
)
from llama_serve.backends.expert_cases import CLAMPED, EXPERT_CASES
from llama_serve.backends.qwen4_cases import QWEN4_CASES
from llama_serve.backends.recurrent_cases import RECURRENT_CASES
from llama_serve.backends.specs import GELU_TANH, SIGMOID, SILU, Activation, Join, Norm
from llama_serve.quant.format import FORMATS

ROWS = [[33], [1]]  # the schedule of an op that treats each token alone

# temperature, top_k, top_p, min_p: greedy, unfiltered, each filter, and all of them
SAMPLINGS = [
    (0, 0, 1, 0),
    (1, 0, 1, 0),
    (4, 3, 1, 0),
    (2, 0, 0.1, 0),
    (4, 0, 1, 0.8),
    (0.8, 40, 0.95, 0.05),
]


@dataclass(frozen=True)
class Embed(Case):
    """The table is one rank's slice of the vocabulary, so some ids fall on either side of it."""

    format: str
    width: int

    def run(self, bench: Bench) -> list[Tensor]:
        table = bench.ops.matrix([stored_as(self.format, bench.random(300, self.width))])
        return [bench.replay(lambda batch: bench.ops.embed(batch, table, 100), [[40], [1]])]


@dataclass(frozen=True)
class EmbedImages(Case):
    """Steps as rank 0 gets them, as the other ranks do, and with no image."""

    width: int

    def run(self, bench: Bench) -> list[Tensor]:
        ops, x = bench.ops, bench.inputs(bench.random(NUM_INPUTS, self.width))
        run = capture(ops, lambda batch: ops.embed_images(batch, x(batch), 0.3), max_tokens=40)
        rows = bench.random(40, self.width)
        steps = make_steps([[30, 1, 9], [4, 0, 1]], NUM_INPUTS)
        forms = [form for s in steps for form in (add_images(s, rows), add_images(s), s)]
        return [torch.cat([to_host(run(step)) for step in forms])]


@dataclass(frozen=True)
class ReadStageInput(Case):
    def run(self, bench: Bench) -> list[Tensor]:
        states = bench.ops.stage_input(5, 72)
        states[:5] = bench.random(5, 72)
        return [bench.replay(lambda batch: bench.ops.read_stage_input(batch, states), [[5], [3]])]


@dataclass(frozen=True)
class Linear(Case):
    formats: Sequence[str] = field(repr=False)  # The matrix stacks one part in each.
    inputs: int
    outputs: int  # of each part
    heights: Sequence[int] = field(repr=False)  # the rows in each step
    bias: bool = False

    def run(self, bench: Bench) -> list[Tensor]:
        shape, scale = (self.outputs, self.inputs), self.inputs**-0.5
        parts = [stored_as(name, bench.random(*shape, scale=scale)) for name in self.formats]
        bias = bench.random(len(parts) * self.outputs) if self.bias else None
        matrix = bench.ops.matrix(parts, bias)
        x = bench.inputs(bench.random(NUM_INPUTS, self.inputs))
        schedule = [[height] for height in self.heights]
        return [bench.replay(lambda batch: bench.ops.linear(x(batch), matrix), schedule)]

    def limit(self, ops: AnyBackend) -> float:
        is_rounded = rounds_activations(ops) and set(self.formats) != {"dense"}
        return INT8_INPUTS_LIMIT if is_rounded else LIMITS[ops.dtype]


@dataclass(frozen=True)
class AddNorm(Case):
    """Two calls: the first starts the residual, as an embedding does, and the second adds to it."""

    width: int
    first_scale: float = 1.0
    second_scale: float | None = 1.0  # None leaves out the second call.
    sum: bool = False  # whether to compare the sum, in place of its norm
    post_norm: bool = False
    gain: float | None = None

    def run(self, bench: Bench) -> list[Tensor]:
        ops = bench.ops
        norm = Norm(ops.vector(bench.random(self.width)), eps=4.0)  # large enough to show
        first, second = map(bench.inputs, bench.random(2, NUM_INPUTS, self.width))
        post_norm = Norm(ops.vector(bench.random(self.width)), 2.0) if self.post_norm else None
        gain = None if self.gain is None else ops.vector(torch.tensor([self.gain]))

        def forward(batch: object) -> Tensor:
            join = Join(post_norm, self.first_scale, gain)
            normed, total = ops.add_norm(first(batch), None, None if self.post_norm else norm, join)
            if self.second_scale is not None:
                join = replace(join, scale=self.second_scale)
                normed, total = ops.add_norm(second(batch), total, norm, join)
            return total if self.sum else normed

        return [bench.replay(forward, ROWS)]

    def limit(self, ops: AnyBackend) -> float:
        """The sum is fp32 in every dtype. Only scaling can round it otherwise than `reference`."""
        if not self.sum:
            return LIMITS[ops.dtype]
        return 0 if self.second_scale in (None, 1) and not self.post_norm else 1e-6


@dataclass(frozen=True)
class RmsNorm(Case):
    """The input is added to its norm, which shows that it was not overwritten."""

    width: int

    def run(self, bench: Bench) -> list[Tensor]:
        ops, x = bench.ops, bench.inputs(bench.random(NUM_INPUTS, self.width))
        norm = Norm(ops.vector(bench.random(self.width)), eps=4.0)
        return [bench.replay(lambda b: ops.add(ops.rms_norm(y := x(b), norm), y, 0.3), ROWS)]


@dataclass(frozen=True)
class ActAndMul(Case):
    width: int
    activation: Activation = field(default=SILU, repr=False)
    fused: bool = True

    def run(self, bench: Bench) -> list[Tensor]:
        values = bench.random(NUM_INPUTS, 2 * self.width, scale=4)
        values[::2, :2] = torch.tensor([-1000, 1000])  # The exponential overflows.
        gate, *up = map(bench.inputs, [values] if self.fused else values.chunk(2, dim=1))

        def forward(batch: object) -> Tensor:
            return bench.ops.act_and_mul(gate(batch), self.activation, *(x(batch) for x in up))

        return [bench.replay(forward, ROWS)]


@dataclass(frozen=True)
class MaskLogits(Case):
    """One row loses every token, one none, and two a random half. Two rows have no mask."""

    vocab_size: int

    def run(self, bench: Bench) -> list[Tensor]:
        device, shape = bench.ops.device, (4, -(-self.vocab_size // 32))
        masks = np.random.default_rng(0).integers(-(2**31), 2**31, shape, np.int32)
        masks[0], masks[1] = 0, -1
        rows = torch.tensor([4, 0, 1, 3], dtype=torch.int32, device=device)
        logits = bench.random(6, self.vocab_size).to(device)
        bench.ops.mask_logits(logits, rows, torch.from_numpy(masks).to(device))
        return [to_host(logits).nan_to_num(torch.nan, neginf=-99)]

    def limit(self, ops: AnyBackend) -> float:
        return 0


@dataclass(frozen=True)
class Sample(Case):
    """The same tokens must be drawn. One row has every token banned, and one has half of them."""

    settings: Sequence[tuple[float, int, float, float]]  # one of SAMPLINGS for each row
    vocab_size: int = 1001

    def run(self, bench: Bench) -> list[Tensor]:
        rows = [(*each, row * 0x9E3779B9 % 2**32) for row, each in enumerate(self.settings)]
        draws, device = np.array(rows, DRAW), bench.ops.device
        uploaded = torch.from_numpy(draws.view(np.int32)).view(len(draws), -1)
        logits = bench.random(len(draws), self.vocab_size) * 1.9 + bench.random(self.vocab_size) / 2
        logits[0] = logits[1, ::2] = -torch.inf
        return [to_host(bench.ops.sample(logits.to(device), draws, uploaded.to(device)))[None]]

    def limit(self, ops: AnyBackend) -> float:
        return 0

    def __str__(self) -> str:
        filters = "temperature {}, top_k {}, top_p {}, min_p {}".format(*self.settings[0])
        return f"{'mixed' if len(set(self.settings)) > 1 else filters}, {self.vocab_size} tokens"


def _linear(*formats: str) -> list[Case]:
    """A regular shape and a ragged one. Only 200 rows fill the pipeline of a GPU's tall tile."""
    return [
        Linear(formats, 128, 32, heights=[1, 70]),
        Linear(formats, 160, 7, heights=[3, 257], bias=True),
        Linear(formats, 4096, 2048, heights=[1, 200, 300], is_large=True),
        Linear(formats, 2080, 333, heights=[5, 40], bias=True, is_large=True),
    ]


# A row's name starts with its op's.
CASES: dict[str, list[Case]] = {
    "embed": [
        Embed(name, width, is_large=width > 96)
        for name in ["dense", *FORMATS, "act-order"]
        for width in (96, 4096)
    ],
    "embed_images": [EmbedImages(73), EmbedImages(2560, graph_tokens=8)],
    "read_stage_input": [ReadStageInput()],
    "add_norm": [
        *(AddNorm(width) for width in (1, 72, 4096, 5120)),
        *(AddNorm(width, is_large=True) for width in (576, 4096, 8192)),
    ],
    "add_norm, scaled": [
        AddNorm(width, first, second, sum)
        for width in (72, 4096)
        # 2 ** 17 takes the residual beyond fp16's range. 12 and 0.22 are Granite's.
        for first, second in ((1, None), (12, None), (2**17, 1), (12, 0.22))
        for sum in (False, True)
    ],
    "add_norm, post-norm": [
        AddNorm(width, 3, 0.5, sum, post_norm=True, gain=0.7)
        for width in (72, 4096)
        for sum in (False, True)
    ],
    "rms_norm, add": [RmsNorm(72), RmsNorm(2816)],
    "act_and_mul": [
        *(ActAndMul(width) for width in (2, 150, 2500)),
        *(ActAndMul(width, is_large=True) for width in (1001, 14_336)),
    ],
    "act_and_mul, other activations": [
        ActAndMul(150, activation, fused)
        for activation in (GELU_TANH, SIGMOID, CLAMPED)
        for fused in (True, False)
    ],
    **ATTENTION_CASES,
    "mask_logits": [*map(MaskLogits, (5, 64, 2149)), MaskLogits(128_256, is_large=True)],
    "sample": [
        case
        for settings in [*([each] * 5 for each in SAMPLINGS), SAMPLINGS * 2]
        for case in (Sample(settings), Sample(settings * 2, 128_256, is_large=True))
    ],
    **{f"linear, {name}": _linear(name, name) for name in ["dense", *FORMATS, "act-order"]},
    "linear, mixed": _linear("Q4_K", "dense", "Q6_K"),
    **EXPERT_CASES,
    **RECURRENT_CASES,
    **QWEN4_CASES,
}


def list_cases(row: str, is_quick: bool) -> list[Case]:
    """A row's large cases, or its small ones if `is_quick` or if it has no others."""
    large = [case for case in CASES[row] if case.is_large and not is_quick]
    return large or [case for case in CASES[row] if not case.is_large]
