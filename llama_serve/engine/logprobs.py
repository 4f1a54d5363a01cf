"""Log-probabilities for the rows of a step that asked for them."""

import torch
from torch import Tensor

from llama_serve.engine.scheduler import Plan
from llama_serve.jobs import Logprobs


class Scores:
    """Some rows of a step's logits, from row `start` on, as they were before sampling."""

    def __init__(self, plan: Plan, start: int, logits: Tensor) -> None:
        self._start = start
        self._wanted: dict[int, tuple[int, int | None]] = {}  # row -> rivals, the token if known
        for row in range(start, start + len(logits)):
            extra = row - len(plan.sampled)
            request, token = (plan.sampled[row], None) if extra < 0 else plan.scored[extra]
            if token is not None or request.job.num_top_logprobs is not None:
                self._wanted[row] = request.job.num_top_logprobs or 0, token
        if self._wanted:
            rows = torch.tensor(list(self._wanted), device=logits.device) - start
            self._table = logits[rows].log_softmax(dim=1)

    def read(self, sample: Tensor) -> dict[int, Logprobs]:
        """By row, given what was sampled from these rows. It waits for the device if any asked."""
        if not self._wanted:
            return {}
        sampled = sample.clamp(min=0).tolist()
        counts = [count for count, _ in self._wanted.values()]
        tokens = [
            sampled[row - self._start] if token is None else token
            for row, (_, token) in self._wanted.items()
        ]
        own = self._table.gather(1, torch.tensor(tokens, device=self._table.device)[:, None])
        best = self._table.topk(min(max(counts), self._table.shape[1]))
        rows = zip(own[:, 0].tolist(), best.indices.tolist(), best.values.tolist(), strict=True)
        return {
            row: Logprobs(logprob, list(zip(ids, values, strict=True))[:count])
            for row, count, (logprob, ids, values) in zip(self._wanted, counts, rows, strict=True)
        }
