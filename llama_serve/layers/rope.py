"""Rotary position embedding (RoPE): its frequencies, and the ways that models stretch them."""

import math

import msgspec
import torch
from torch import Tensor

from llama_serve.errors import UnsupportedModelError
from llama_serve.parallel.step import NUM_AXES
from llama_serve.weights.checkpoint import Positive

ROPE_TYPES = ("default", "linear", "llama3", "yarn", "longrope")


class Rope(msgspec.Struct, frozen=True, kw_only=True):
    """The fields from `rope_type` to `long_factor` are Hugging Face's `rope_parameters`."""

    dim: int  # how many of a head's dimensions turn
    rope_type: str = "default"
    rope_theta: Positive = 10_000.0
    factor: Positive = 1.0
    original_max_position_embeddings: Positive = 8192
    low_freq_factor: Positive = 1.0  # llama3
    high_freq_factor: Positive = 4.0
    beta_slow: Positive = 1.0  # YaRN
    beta_fast: Positive = 32.0
    truncate: bool = True
    attention_factor: float | None = None
    mscale: float = 0.0
    mscale_all_dim: float = 0.0
    short_factor: tuple[Positive, ...] = ()  # LongRoPE: a divisor for each frequency
    long_factor: tuple[Positive, ...] = ()
    divisors: tuple[float, ...] = ()  # of each frequency: how GGUF files state llama3 scaling
    ext_factor: float = 1.0  # how fully YaRN spares the high frequencies; 0 is linear scaling
    is_local: bool = False  # whether only sliding layers have it, beside the full layers' own
    sections: tuple[int, ...] = ()  # M-RoPE's `mrope_section`: pairs for time, height and width

    def __post_init__(self) -> None:
        if self.rope_type not in ROPE_TYPES:
            known = ", ".join(ROPE_TYPES)
            raise UnsupportedModelError(f"unknown rope_type {self.rope_type!r}; known: {known}")
        if self.dim < 2 or self.dim % 2:
            raise ValueError(f"impossible shape: RoPE cannot turn {self.dim} dimensions in pairs")
        if 0 < len(self.sections) < NUM_AXES:
            raise ValueError(f"mrope_section needs {NUM_AXES} entries, not {len(self.sections)}")
        lists = {"rope_freqs.weight": self.divisors} if self.divisors else {}
        if self.rope_type == "longrope":
            lists |= {"short_factor": self.short_factor, "long_factor": self.long_factor}
        for name, factors in lists.items():
            if len(factors) != self.dim // 2:
                raise ValueError(f"{name} does not fit a head's {self.dim // 2} RoPE frequencies")

    @property
    def short_context(self) -> int | None:
        """Under LongRoPE, the longest sequence that takes the first set of `frequencies`."""
        return int(self.original_max_position_embeddings) if self.rope_type == "longrope" else None

    def frequencies(self) -> Tensor:
        """Radians per position for each pair of dimensions: [variants, dim / 2].

        LongRoPE has two variants, for short sequences and for long ones. The others have one.
        """
        plain = 1.0 / self.rope_theta ** (torch.arange(0, self.dim, 2).float()[None] / self.dim)
        if self.divisors:
            plain /= torch.tensor(self.divisors)
        if self.rope_type == "default":
            return plain
        if self.rope_type == "longrope":
            return plain / torch.tensor([self.short_factor, self.long_factor])
        # Each scaling slows some frequencies by `factor`; they differ in which, and how fully.
        if self.rope_type == "linear":
            slowed = torch.ones_like(plain)
        elif self.rope_type == "llama3":
            turns = self.original_max_position_embeddings * plain / math.tau
            slowed = _ramp(turns, self.high_freq_factor, self.low_freq_factor)
        else:
            first = self._pair_that_turns(self.beta_fast)
            last = self._pair_that_turns(self.beta_slow)
            if self.truncate:
                first, last = math.floor(first), math.ceil(last)
            slowed = _ramp(torch.arange(self.dim // 2), max(first, 0), min(last, self.dim - 1))
            slowed = slowed * self.ext_factor + (1 - self.ext_factor)
        return plain * (1 - slowed) + plain / self.factor * slowed

    def axes(self) -> Tensor:
        """Under M-RoPE, the axis whose position turns each pair: int32 [dim / 2].

        The axes take turns. Once height or width has had its section, time takes its place.
        """
        turns = (divmod(pair, NUM_AXES) for pair in range(self.dim // 2))
        axes = [axis if turn < self.sections[axis] else 0 for turn, axis in turns]
        return torch.tensor(axes, dtype=torch.int32)

    @property
    def amplitude(self) -> float:
        """YaRN and LongRoPE also lengthen queries and keys, to keep attention sharp."""
        if self.rope_type not in ("yarn", "longrope"):
            return 1.0
        if self.attention_factor is not None:
            return self.attention_factor
        log_factor = math.log(max(self.factor, 1.0))
        if self.rope_type == "longrope":
            return math.sqrt(
                1 + log_factor / math.log(max(self.original_max_position_embeddings, 2))
            )
        growth = 0.1 * log_factor
        if self.mscale and self.mscale_all_dim:
            return (1 + growth * self.mscale) / (1 + growth * self.mscale_all_dim)
        return 1 + growth

    def stretch(self, seq_len: int) -> int:
        """The context to serve. Qwen's instructions add YaRN but leave the length as it was."""
        if self.rope_type != "yarn":
            return seq_len
        return max(seq_len, int(self.original_max_position_embeddings * self.factor))

    def _pair_that_turns(self, turns: float) -> float:
        """The index of the pair that goes round `turns` times in the original context."""
        wavelength = self.original_max_position_embeddings / turns
        return self.dim / 2 * math.log(wavelength / math.tau, self.rope_theta)


def _ramp(x: Tensor, zero_at: float, one_at: float) -> Tensor:
    return ((x - zero_at) / (one_at - zero_at or 1e-3)).clamp(0, 1)
