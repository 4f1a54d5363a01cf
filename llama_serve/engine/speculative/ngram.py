"""N-gram (prompt lookup) speculative decoding.

If a request's last tokens occurred earlier in it, the tokens that followed then are proposed as the
draft. Each prediction is compared with the token that was sampled, whether or not a step verified
it. So acceptance probabilities are learnt at no cost, and a request whose predictions miss stops
drafting.
"""

import sys
from collections.abc import Sequence
from itertools import cycle, islice

MIN_MATCH, MAX_MATCH = 2, 32  # in tokens; a longer match predicts no better
# The probability that a match continues, by the bit length of its length: 2-3 tokens, 4-7, ...
INITIAL_ACCEPTANCE = {2: 0.3, 3: 0.6, 4: 0.8, 5: 0.92, 6: 0.97}
LEARNING_RATE = 0.1
# The cost of one more row, as a fraction of a one-row step. On a GPU it includes the loss of
# overlap between scheduling and execution.
ROW_COSTS = {"cpu": 0.4, "cuda": 0.05}
# In a larger batch, too few draft tokens pay off to cover the cost of the search.
MAX_BATCH_SIZES = {"cpu": 4, "cuda": 24}


def break_even_acceptance(device_type: str, batch_size: int) -> float | None:
    """Return the acceptance probability at which a draft token pays for its row.

    It nears 1 as the batch grows. None means that the batch is too large to speculate.
    """
    cost = ROW_COSTS[device_type]
    if batch_size > MAX_BATCH_SIZES[device_type]:
        return None
    return cost * batch_size / (1 + cost * (batch_size - 1))


class Drafter:
    """Proposes draft tokens for one request, and learns how often they are accepted."""

    def __init__(self) -> None:
        self._text = ""  # one character per token, since str.rfind is fast
        self._match_length = 0  # of the suffix of the text that occurred earlier; 0 for none
        self._match_end = 0  # the index just after that earlier occurrence
        self._acceptance = dict(INITIAL_ACCEPTANCE)

    def propose(self, tokens: Sequence[int], limit: int, min_acceptance: float) -> list[int]:
        """Return up to `limit` draft tokens to follow `tokens`.

        The draft ends where the probability that all of it is accepted falls below
        `min_acceptance`.
        """
        self._observe(tokens[len(self._text) :])
        self._find_longer_match()
        count, acceptance = 0, 1.0
        while self._match_length and count < limit:
            acceptance *= self._acceptance[_length_bucket(self._match_length + count)]
            if acceptance < min_acceptance:
                break
            count += 1
        # A continuation that reaches the end of the text is a repeating pattern, so cycle it.
        return list(islice(cycle(tokens[self._match_end : self._match_end + count]), count))

    def _observe(self, new_tokens: Sequence[int]) -> None:
        """Extend or drop the current match with each new token, and update the probabilities."""
        new_text = "".join([chr(token % sys.maxunicode) for token in new_tokens])
        self._text += new_text
        for character in new_text:
            if not self._match_length:
                break
            is_hit = character == self._text[self._match_end]
            bucket = _length_bucket(self._match_length)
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
