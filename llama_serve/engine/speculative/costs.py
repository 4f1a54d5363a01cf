"""What speculation costs, measured while serving. The unit is the time of a plain decode step.

A machine's speed drifts with its load and with the context's length, and single steps stall. So a
sample is the ratio of a time to that of the latest plain step, a plain step gives at most one
sample of each cost, and an estimate is the median of the latest samples.

A plain step lets the next one overlap it. A step that does not leaves a GPU idle while the host
works, and that time is the stall. On a CPU it measures about 0.
"""

from collections import defaultdict, deque
from math import inf
from statistics import median_low

NUM_SAMPLES = 10
MAX_AGE = 16  # in steps; an older plain step is not compared with
# While every step has a draft, one in so many goes without, as a yardstick. The interval grows.
FIRST_INTERVAL, LAST_INTERVAL, INTERVAL_GROWTH = 1.0, 64, 1.3
# Up to this many draft rows, each count is measured apart, as kernels work in tiles of rows.
EXACT_ROWS = 8
NUM_BUCKETS = 18
MIN_ROW_COST = 0.002
LONG_BACKLOG = 16  # A proposer's pass that reads this many tokens measures the cost of reading.
INITIAL_PASS_COST, INITIAL_READ_COST = 0.1, 0.005


class Costs:
    """The costs at one batch size."""

    def __init__(self, initial_row_cost: float) -> None:
        self.per_pass = INITIAL_PASS_COST  # of a model proposer, for one token of each draft
        self.per_read = INITIAL_READ_COST  # for each token of its backlog
        self.stall = 0.0  # what a step adds by not letting the next overlap it
        self.plain_s = inf
        self._initial_row_cost = initial_row_cost
        self._per_row = [initial_row_cost] * NUM_BUCKETS
        self._samples: defaultdict[int | str, deque[float]] = defaultdict(
            lambda: deque(maxlen=NUM_SAMPLES)
        )
        self._sampled: set[int | str] = set()  # since the latest plain step
        self._age, self._interval = 0, FIRST_INTERVAL

    @property
    def needs_plain_step(self) -> bool:
        return self._age >= self._interval

    def per_row(self, num_rows: int) -> float:
        """Return what each draft row adds to a step of the target that has `num_rows` of them."""
        return self._per_row[_bucket(num_rows)]

    def start_interval(self) -> None:
        """Count a plain step, after which steps may have drafts again."""
        if self.needs_plain_step:
            self._interval = min(INTERVAL_GROWTH * self._interval, LAST_INTERVAL)
        self._age = 0

    def observe_step(self, num_rows: int, may_overlap: bool, elapsed_s: float) -> None:
        """Record a step of the target, with `num_rows` draft rows."""
        if may_overlap and not num_rows:
            self.start_interval()
            self.plain_s = elapsed_s
            self._sampled.clear()
            return
        self._age += 1
        if self._age > MAX_AGE:
            return
        extra = elapsed_s / self.plain_s - 1
        if not num_rows:
            self._record("stall", extra)
            self.stall = max(self._estimate("stall", 0), 0)
        elif self._record(_bucket(num_rows), (extra - (not may_overlap) * self.stall) / num_rows):
            estimate = self._initial_row_cost
            for bucket in range(NUM_BUCKETS):  # Each starts from the estimate for fewer rows.
                estimate = max(self._estimate(bucket, estimate), MIN_ROW_COST)
                self._per_row[bucket] = estimate

    def observe_pass(self, num_read: int, elapsed_s: float) -> None:
        """Record a pass of the model proposer, which also read `num_read` tokens of backlog."""
        cost = elapsed_s / self.plain_s
        if num_read >= LONG_BACKLOG:
            self._record("read", max(cost - self.per_pass, cost / 4) / num_read)
            self.per_read = self._estimate("read", INITIAL_READ_COST)
        else:
            self._record("pass", max(cost - num_read * self.per_read, cost / 4))
            self.per_pass = self._estimate("pass", INITIAL_PASS_COST)

    def _record(self, kind: int | str, cost: float) -> bool:
        """Keep a sample, if it is the first of its kind since a plain step. Return whether so."""
        if self.plain_s == inf or kind in self._sampled:
            return False
        self._sampled.add(kind)
        self._samples[kind].append(cost)
        return True

    def _estimate(self, kind: int | str, initial: float) -> float:
        """The lower median, so that one slow sample does not end the trials that would mend it."""
        return median_low([initial, *self._samples[kind]])


def _bucket(num_rows: int) -> int:
    doublings = (num_rows // EXACT_ROWS).bit_length() if num_rows > EXACT_ROWS else 0
    return min(min(num_rows, EXACT_ROWS) + doublings, NUM_BUCKETS - 1)
