"""Guesses how a reply goes on, from what followed its last tokens earlier in the same request.

Every guess is checked against the token that came, whether or not a step tried it. So the chances
are learnt for nothing, and a request whose guesses miss stops spending rows on them.
"""

import sys
from collections.abc import Sequence
from itertools import cycle, islice

MIN_MATCH, MAX_MATCH = 2, 32  # tokens; a longer match is no surer
# That a match goes on, by its length's number of bits: 2 to 3 tokens, 4 to 7, and so on.
FIRST_CHANCES = {2: 0.3, 3: 0.6, 4: 0.8, 5: 0.92, 6: 0.97}
LEARNING_RATE = 0.1
# What one more row adds to a step of one row. A GPU's includes the loss of overlap.
ROW_COSTS = {"cpu": 0.4, "cuda": 0.05}
MAX_STREAMS = {"cpu": 4, "cuda": 24}  # With more, too few guesses qualify to pay for the search.


def break_even_chance(device_type: str, num_streams: int) -> float | None:
    """A row's cost over a token's. It nears 1 as a batch grows, and then None says not to guess."""
    cost = ROW_COSTS[device_type]
    if num_streams > MAX_STREAMS[device_type]:
        return None
    return cost * num_streams / (1 + cost * (num_streams - 1))


class Drafter:
    def __init__(self) -> None:
        self._text = ""  # a character for each token, since Python searches strings quickly
        self._length = 0  # of the text's end that has occurred before; 0 for none
        self._source = 0  # where that occurrence goes on
        self._chances = dict(FIRST_CHANCES)

    def guess(self, tokens: Sequence[int], limit: int, least_chance: float) -> list[int]:
        """What may follow `tokens`, as far as all of it is right with at least that chance."""
        self._follow(tokens[len(self._text) :])
        self._find_longer_match()
        count, chance = 0, 1.0
        while self._length and count < limit:
            chance *= self._chances[_kind(self._length + count)]
            if chance < least_chance:
                break
            count += 1
        # A source that runs into the end of the text is a pattern that repeats.
        return list(islice(cycle(tokens[self._source : self._source + count]), count))

    def _follow(self, new_tokens: Sequence[int]) -> None:
        news = "".join([chr(token % sys.maxunicode) for token in new_tokens])
        self._text += news
        for character in news:
            if not self._length:
                break
            is_hit, kind = character == self._text[self._source], _kind(self._length)
            self._chances[kind] += LEARNING_RATE * (is_hit - self._chances[kind])
            self._source += 1
            self._length = self._length + 1 if is_hit else 0

    def _find_longer_match(self) -> None:
        for length in range(max(self._length + 1, MIN_MATCH), MAX_MATCH + 1):
            if (start := self._text.rfind(self._text[-length:], 0, -1)) < 0:
                break
            self._length, self._source = length, start + length


def _kind(length: int) -> int:
    return min(length, MAX_MATCH).bit_length()
