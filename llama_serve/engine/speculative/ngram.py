"""N-gram (prompt lookup) drafts.

If a request's last tokens occurred earlier in it, the tokens that followed then are the guesses.
Each prediction is compared with the token that was sampled, whether or not a step verified it. So
the confidence is an acceptance rate that was learnt at no cost.
"""

import sys
from collections import defaultdict
from collections.abc import Sequence
from math import prod

from llama_serve.engine.request import Request, Row
from llama_serve.engine.speculative.proposer import Guess, Proposer

MIN_MATCH, MAX_MATCH = 2, 32  # in tokens; a longer match predicts no better
# The probability that a match continues, by its length. From 8 on, lengths go by powers of two.
INITIAL_ACCEPTANCE = {2: 0.3, 3: 0.35, 4: 0.5, 5: 0.55, 6: 0.7, 7: 0.8, 8: 0.92, 16: 0.98, 32: 0.99}
LEARNING_RATE = 0.1


class NgramProposer(Proposer):
    """It needs no token that is in flight, since it guesses those too."""

    def __init__(self) -> None:
        self._lookups: defaultdict[Request, Lookup] = defaultdict(Lookup)

    def propose(self, rows: Sequence[Row]) -> list[Guess | None]:
        return [self._guess(request, len(draft_tokens)) for request, draft_tokens in rows]

    def forget(self, request: Request) -> None:
        self._lookups.pop(request, None)

    def _guess(self, request: Request, num_drafted: int) -> Guess | None:
        lookup, offset = self._lookups[request], request.num_in_flight + num_drafted
        if not num_drafted:
            lookup.read(request.tokens)
        if not lookup.match_length:
            return None
        # A continuation that reaches the end of the text is a repeating pattern, so cycle it.
        index = lookup.match_end + offset % (len(request.tokens) - lookup.match_end)
        unverified = range(offset if num_drafted else 0, offset + 1)
        return Guess(request.tokens[index], prod(map(lookup.acceptance, unverified)))


class Lookup:
    """The longest earlier occurrence of one request's last tokens."""

    def __init__(self) -> None:
        self.match_length = 0  # 0 for none
        self.match_end = 0  # the index just after that occurrence
        self._text = ""  # one character per token, since str.rfind is fast
        self._acceptance = dict(INITIAL_ACCEPTANCE)

    def read(self, tokens: Sequence[int]) -> None:
        self._follow_match(tokens[len(self._text) :])
        for length in range(max(self.match_length + 1, MIN_MATCH), MAX_MATCH + 1):
            if (start := self._text.rfind(self._text[-length:], 0, -1)) < 0:
                break
            self.match_length, self.match_end = length, start + length

    def acceptance(self, offset: int) -> float:
        """Return the probability that the match continues, if it has for `offset` more tokens."""
        return self._acceptance[_length_bucket(self.match_length + offset)]

    def _follow_match(self, new_tokens: Sequence[int]) -> None:
        """Extend or drop the current match with each new token, and update the probabilities."""
        new_text = "".join([chr(token % sys.maxunicode) for token in new_tokens])
        self._text += new_text
        for character in new_text:
            if not self.match_length:
                break
            is_hit = character == self._text[self.match_end]
            bucket = _length_bucket(self.match_length)
            self._acceptance[bucket] += LEARNING_RATE * (is_hit - self._acceptance[bucket])
            self.match_end += 1
            self.match_length = self.match_length + 1 if is_hit else 0


def _length_bucket(length: int) -> int:
    return length if length < 8 else 1 << (min(length, MAX_MATCH).bit_length() - 1)
