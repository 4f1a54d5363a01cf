"""Sizes the chunks of chunked prefill, so that a long prompt does not stall decoding."""

TARGET_STEP_S = 0.2
SHARED_STEP_S = 0.1  # Each token of one owner's reply waits for a chunk of another's prompt.
# A lone prompt's steps slow down as its context grows, and a newcomer must wait for one. So they
# shrink once they take longer than both this, and LONE_SLOWDOWN times a full step at its fastest.
LONE_STEP_S, LONE_SLOWDOWN = 0.5, 1.25
SMALLEST_CHUNK = 1 / 4  # of a full step. Less would waste time, as every step reads all weights.
MIN_PREFILL_TOKENS = 32  # A smaller step is bound by memory bandwidth, so it is no faster.


class TokenBudget:
    """Chooses how many tokens a step may compute, from the speed of recent steps."""

    def __init__(self, max_tokens: int) -> None:
        self.max_tokens = max_tokens
        self._tokens_per_s = self._best_tokens_per_s = 0.0

    def next(self, num_decoding: int, others_may_wait: bool = False, num_owners: int = 1) -> int:
        """Return the next step's token budget.

        It is about `max_tokens` if nothing waits for the step, and else what fits in TARGET_STEP_S.
        `others_may_wait` says that something may wait besides the `num_decoding` sequences, such as
        another model's request. If `num_owners` is over one, the target is SHARED_STEP_S.
        """
        if not (num_decoding or others_may_wait or num_owners > 1):
            return self._count_lone_tokens()
        step_s = SHARED_STEP_S if num_owners > 1 else TARGET_STEP_S
        paced = max(int(self._tokens_per_s * step_s), num_decoding + MIN_PREFILL_TOKENS)
        return min(paced, self.max_tokens)

    def observe(self, num_tokens: int, elapsed_s: float) -> None:
        """Update the measured speed with a finished step."""
        if num_tokens >= MIN_PREFILL_TOKENS:
            rate = num_tokens / elapsed_s
            # Follow a drop at once, since prefill slows as its context grows. Smooth a rise.
            self._tokens_per_s = min(rate, (rate + (self._tokens_per_s or rate)) / 2)
            self._best_tokens_per_s = max(self._best_tokens_per_s, self._tokens_per_s)

    def _count_lone_tokens(self) -> int:
        if not self._best_tokens_per_s:
            return self.max_tokens
        step_s = max(LONE_STEP_S, LONE_SLOWDOWN * self.max_tokens / self._best_tokens_per_s)
        paced = max(
            self._tokens_per_s * step_s, SMALLEST_CHUNK * self.max_tokens, MIN_PREFILL_TOKENS
        )
        return min(int(paced), self.max_tokens)
