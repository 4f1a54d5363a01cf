"""Weighted max-min shares of a step's tokens, of the batch's places and of the KV cache."""

from collections.abc import Collection, Mapping
from math import ceil, inf

ROUNDING = 1e-9  # so that a share of exactly three places is not taken for 2.999...


def split_tokens(
    num_tokens: int, weights: Mapping[str, float], spent: Mapping[str, int]
) -> dict[str, int]:
    """Deal out tokens so that, with those already `spent`, the owners' totals follow `weights`.

    Quotas are rounded up, and an owner that has had its share is left out.

    >>> split_tokens(70, {"a": 1, "b": 3, "c": 1}, {"a": 10, "b": 0, "c": 50})
    {'a': 10, 'b': 60}
    """
    level, total, total_weight = inf, num_tokens, 0.0
    for owner in sorted(weights, key=lambda owner: spent[owner] / weights[owner]):
        if spent[owner] / weights[owner] >= level:
            break
        total, total_weight = total + spent[owner], total_weight + weights[owner]
        level = total / total_weight
    quotas = {owner: ceil(level * weight) - spent[owner] for owner, weight in weights.items()}
    return {owner: quota for owner, quota in quotas.items() if quota > 0}


class Holdings:
    """How much of one resource each owner holds, and how much it has a right to."""

    def __init__(
        self,
        capacity: int,
        held: dict[str, int],
        weights: Mapping[str, float],
        waiting: Collection[str],
    ) -> None:
        """The `waiting` owners want more. What the others leave of their shares goes to those."""
        self._weights = weights
        self._held = held
        self._level, total_weight = inf, sum(weights.values())
        for owner in sorted(weights, key=lambda owner: inf if owner in waiting else self.of(owner)):
            self._level = capacity / max(total_weight, weights[owner])
            if owner in waiting or self.of(owner) > self._level:
                break
            capacity, total_weight = capacity - self._held[owner], total_weight - weights[owner]

    def of(self, owner: str, extra: int = 0) -> float:
        """Return what an owner would hold with `extra` more, divided by its weight."""
        return (self._held[owner] + extra) / self._weights[owner]

    def is_within_share(self, owner: str, extra: int) -> bool:
        return self.of(owner, extra) <= self._level * (1 + ROUNDING)

    def add(self, owner: str, amount: int) -> None:
        self._held[owner] += amount
