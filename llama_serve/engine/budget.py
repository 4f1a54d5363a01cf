"""How many tokens a step may take, so that a long prompt never freezes the other streams."""

TARGET_STEP_S = 0.2
MIN_PREFILL_TOKENS = 32  # Below this, the products wait on memory and a step gets no quicker.


class TokenBudget:
    def __init__(self, max_tokens: int) -> None:
        self.max_tokens = max_tokens
        self._tokens_per_s = 0.0

    def next(self, num_decoding: int, others_may_wait: bool = False) -> int:
        """`is_awaited`: something besides this model's own streams may be held up by the step."""
        if not (num_decoding or others_may_wait):
            return self.max_tokens
        paced = max(int(self._tokens_per_s * TARGET_STEP_S), num_decoding + MIN_PREFILL_TOKENS)
        return min(paced, self.max_tokens)

    def observe(self, num_tokens: int, elapsed_s: float) -> None:
        if num_tokens >= MIN_PREFILL_TOKENS:
            rate = num_tokens / elapsed_s
            # Slow down at once, as a prompt's context grows, but speed up with care.
            self._tokens_per_s = min(rate, (rate + (self._tokens_per_s or rate)) / 2)
