"""Turns a model proposer's confidence into the measured probability that its guess is accepted."""

from bisect import bisect
from dataclasses import dataclass, field

BIN_EDGES = (0.25, 0.45, 0.65, 0.85, 0.95)
BIN_CONFIDENCES = (0.15, 0.35, 0.55, 0.75, 0.9, 0.98)  # a typical one in each bin
# By token, not by guess: after a pause in drafting, a few probes outweigh the past.
DECAY = 0.99


@dataclass
class Acceptance:
    """Decaying counts of guesses and hits, by confidence. At first it trusts the confidence."""

    guesses: list[float] = field(default_factory=lambda: [1.0] * len(BIN_CONFIDENCES))
    hits: list[float] = field(default_factory=lambda: [*BIN_CONFIDENCES])

    @property
    def mean(self) -> float:
        return sum(self.hits) / sum(self.guesses)

    def copy(self) -> "Acceptance":
        return Acceptance([*self.guesses], [*self.hits])

    def observe(self, confidence: float, is_hit: bool, num_tokens: int) -> None:
        """Count a guess, which came `num_tokens` after the one before it."""
        kept, index = DECAY**num_tokens, bisect(BIN_EDGES, confidence)
        self.guesses = [count * kept for count in self.guesses]
        self.hits = [count * kept for count in self.hits]
        self.guesses[index] += 1
        self.hits[index] += is_hit

    def of(self, confidence: float) -> float:
        return self._list_rates()[bisect(BIN_EDGES, confidence)]

    def expect_gain(self, chance: float, price: float) -> float:
        """Return the tokens that the next guess should gain, after the `price` of verifying it.

        `chance` is that of the draft before it. A guess that is not worth the price is left out.
        """
        gains = (max(chance * rate - price, 0) for rate in self._list_rates())
        return sum(n * gain for n, gain in zip(self.guesses, gains, strict=True)) / sum(
            self.guesses
        )

    def _list_rates(self) -> list[float]:
        """Return each bin's rate. One with few guesses leans on how honest all confidences were."""
        claimed = sum(n * c for n, c in zip(self.guesses, BIN_CONFIDENCES, strict=True))
        honesty = sum(self.hits) / claimed
        return [
            (hits + min(honesty * confidence, confidence**0.5)) / (guesses + 1)
            for guesses, hits, confidence in zip(
                self.guesses, self.hits, BIN_CONFIDENCES, strict=True
            )
        ]
