"""Log-probabilities for the rows of a step that asked for them."""

import numpy as np
import torch
from torch import Tensor

from llama_serve.backends.transfer import Upload
from llama_serve.engine.scheduler import ScheduledStep
from llama_serve.ipc.messages import Logprobs
from llama_serve.parallel.step import Ints


class Scores:
    """For some rows of one step. It works on the device, and is read from the step's download."""

    def __init__(self, plan: ScheduledStep, rows: range, vocab_size: int, upload: Upload) -> None:
        self._counts: dict[int, int] = {}  # of rivals to list, by row
        known = []  # The prompt's tokens. Their rows come after the sampled ones.
        for row in rows:
            if row >= len(plan.sampled):
                request, token = plan.scored[row - len(plan.sampled)]
                known.append(token)
            elif (request := plan.sampled[row].request).job.num_top_logprobs is None:
                continue
            self._counts[row] = min(request.job.num_top_logprobs or 0, vocab_size)
        self._width = 1 + max(self._counts.values(), default=0)
        self.num_words = 2 * len(self._counts) * self._width
        if self._counts:
            self._parcel = upload
            self._rows = upload.add(np.fromiter(self._counts, np.int32) - rows.start)
            self._known = upload.add(np.array(known, np.int32))

    def note(self, logits: Tensor) -> None:
        """Call it before sampling alters them."""
        self._table = logits.index_select(0, self._parcel[self._rows]).log_softmax(dim=1)

    def words(self, sample: Tensor) -> Tensor:
        """Each row's own token and its rivals, and then their logprobs."""
        own = torch.cat([sample.clamp(min=0), self._parcel[self._known]])[self._parcel[self._rows]]
        tokens = torch.cat([own[:, None].long(), self._table.topk(self._width - 1).indices], dim=1)
        logprobs = self._table.gather(1, tokens)
        del self._table  # A long prompt has many of these, and each is large.
        return torch.cat([tokens.int(), logprobs.view(torch.int32)]).view(-1)

    def read(self, words: Ints) -> dict[int, Logprobs]:
        tokens, bits = words.reshape(2, -1, self._width)
        rows = zip(self._counts.items(), tokens.tolist(), bits.view("f4").tolist(), strict=True)
        return {
            row: Logprobs(values[0], list(zip(ids, values, strict=True))[1 : 1 + count])
            for (row, count), ids, values in rows
        }
