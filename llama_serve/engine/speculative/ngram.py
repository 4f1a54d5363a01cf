"""Guesses how a reply goes on, from what followed its last tokens earlier in the same request.

Every guess is checked against the token that came, whether or not a step tried it. So the chances
are learnt for nothing, and a request whose guesses miss stops spending rows on them.
"""

import sys
from collections.abc import Sequence
from itertools import cycle, islice

MIN_MATCH, MAX_MATCH = 2, 32  # tokens; a longer match is no surer
# That a match goes on, by its length's number of bits: 2 to 3 tokens, 4 to 7, and so on.
INITIAL_ACCEPTANCE = {2: 0.3, 3: 0.6, 4: 0.8, 5: 0.92, 6: 0.97}
LEARNING_RATE = 0.1
# What one more row adds to a step of one row. A GPU's includes the loss of overlap.
ROW_COSTS = {"cpu": 0.4, "cuda": 0.05}
MAX_BATCH_SIZES = {
    "cpu": 4,
    "cuda": 24,
}  # With more, too few guesses qualify to pay for the search.


def break_even_acceptance(device_type: str, batch_size: int) -> float | None:
    """A row's cost over a token's. It nears 1 as a batch grows, and then None says not to guess."""
    cost = ROW_COSTS[device_type]
    if batch_size > MAX_BATCH_SIZES[device_type]:
        return None
    return cost * batch_size / (1 + cost * (batch_size - 1))


class Drafter:
    def __init__(self) -> None:
        self._text = ""  # a character for each token, since Python searches strings quickly
        self._match_length = 0  # of the text's end that has occurred before; 0 for none
        self._match_end = 0  # where that occurrence goes on
        self._acceptance = dict(INITIAL_ACCEPTANCE)

    def propose(self, tokens: Sequence[int], limit: int, min_acceptance: float) -> list[int]:
        """What may follow `tokens`, as far as all of it is right with at least that chance."""
        self._observe(tokens[len(self._text) :])
        self._find_longer_match()
        count, acceptance = 0, 1.0
        while self._match_length and count < limit:
            acceptance *= self._acceptance[_length_bucket(self._match_length + count)]
            if acceptance < min_acceptance:
                break
            count += 1
        # A source that runs into the end of the text is a pattern that repeats.
        return list(islice(cycle(tokens[self._match_end : self._match_end + count]), count))

    def _observe(self, new_tokens: Sequence[int]) -> None:
        new_text = "".join([chr(token % sys.maxunicode) for token in new_tokens])
        self._text += new_text
        for character in new_text:
            if not self._match_length:
                break
            is_hit, bucket = (
                character == self._text[self._match_end],
                _length_bucket(self._match_length),
            )
            self._acceptance[bucket] += LEARNING_RATE * (is_hit - self._acceptance[bucket])
            self._match_end += 1
            self._match_length = self._match_length + 1 if is_hit else 0

    def _find_longer_match(self) -> None:
        for length in range(max(self._match_length + 1, MIN_MATCH), MAX_MATCH + 1):
            if (start := self._text.rfind(self._text[-length:], 0, -1)) < 0:
                break
            self._match_length, self._match_end = length, start + length


def _length_bucket(length: int) -> int:
    return min(length, MAX_MATCH).bit_length()
