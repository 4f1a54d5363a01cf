"""Rotary position embedding: its frequencies, and the ways that models stretch them."""

import math
from typing import Annotated

import msgspec
import torch
from torch import Tensor

Positive = Annotated[float, msgspec.Meta(gt=0)]

ROPE_TYPES = ("default", "linear", "llama3", "yarn")


class Rope(msgspec.Struct, frozen=True, kw_only=True):
    """The fields are spelt as in Hugging Face's `rope_parameters`."""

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
    divisors: tuple[float, ...] = ()  # of each frequency: how GGUF files state llama3 scaling

    def frequencies(self, head_dim: int) -> Tensor:
        """Radians per position for each pair of a head's dimensions: [head_dim / 2]."""
        plain = 1.0 / self.rope_theta ** (torch.arange(0, head_dim, 2).float() / head_dim)
        if self.divisors:
            plain /= torch.tensor(self.divisors)
        if self.rope_type == "default":
            return plain
        # Each scaling slows some frequencies by `factor`; they differ in which, and how fully.
        if self.rope_type == "linear":
            slowed = torch.ones_like(plain)
        elif self.rope_type == "llama3":
            turns = self.original_max_position_embeddings * plain / math.tau
            slowed = _ramp(turns, self.high_freq_factor, self.low_freq_factor)
        else:
            first = self._pair_that_turns(self.beta_fast, head_dim)
            last = self._pair_that_turns(self.beta_slow, head_dim)
            if self.truncate:
                first, last = math.floor(first), math.ceil(last)
            slowed = _ramp(torch.arange(head_dim // 2), max(first, 0), min(last, head_dim - 1))
        return plain * (1 - slowed) + plain / self.factor * slowed

    @property
    def amplitude(self) -> float:
        """YaRN also lengthens queries and keys, to keep attention sharp over a long context."""
        if self.rope_type != "yarn":
            return 1.0
        if self.attention_factor is not None:
            return self.attention_factor
        growth = 0.1 * math.log(max(self.factor, 1.0))
        if self.mscale and self.mscale_all_dim:
            return (1 + growth * self.mscale) / (1 + growth * self.mscale_all_dim)
        return 1 + growth

    def stretch(self, seq_len: int) -> int:
        """The context to serve. Qwen's instructions add YaRN but leave the length as it was."""
        if self.rope_type != "yarn":
            return seq_len
        return max(seq_len, int(self.original_max_position_embeddings * self.factor))

    def _pair_that_turns(self, turns: float, head_dim: int) -> float:
        """The index of the pair that goes round `turns` times in the original context."""
        wavelength = self.original_max_position_embeddings / turns
        return head_dim / 2 * math.log(wavelength / math.tau, self.rope_theta)


def pairs_to_halves(rows: Tensor, head_dim: int) -> Tensor:
    """Reorder heads that rotate dimensions 2i and 2i + 1 together. We rotate i and i + half."""
    pairs: Tensor = rows.unflatten(0, (-1, head_dim // 2, 2))
    return pairs.transpose(1, 2).flatten(0, 2)


def _ramp(x: Tensor, zero_at: float, one_at: float) -> Tensor:
    return ((x - zero_at) / (one_at - zero_at or 1e-3)).clamp(0, 1)
