"""Log-probabilities for the rows of a step that asked for them."""

import numpy as np
import torch
from torch import Tensor

from llama_serve.backends.transfer import Upload
from llama_serve.engine.scheduler import ScheduledStep
from llama_serve.ipc.messages import Logprobs
from llama_serve.parallel.step import Ints


class LogprobsGatherer:
    """For some rows of one step. It works on the device, and is read from the step's download."""

    def __init__(
        self, scheduled: ScheduledStep, rows: range, vocab_size: int, upload: Upload
    ) -> None:
        self._num_top: dict[int, int] = {}  # of rivals to list, by row
        prompt_tokens = []  # The prompt's tokens. Their rows come after the sampled ones.
        for row in rows:
            if row >= len(scheduled.sampled):
                request, token = scheduled.scored[row - len(scheduled.sampled)]
                prompt_tokens.append(token)
            elif (request := scheduled.sampled[row].request).job.num_top_logprobs is None:
                continue
            self._num_top[row] = min(request.job.num_top_logprobs or 0, vocab_size)
        self._width = 1 + max(self._num_top.values(), default=0)
        self.num_words = 2 * len(self._num_top) * self._width
        if self._num_top:
            self._upload = upload
            self._rows_key = upload.add(np.fromiter(self._num_top, np.int32) - rows.start)
            self._prompt_tokens_key = upload.add(np.array(prompt_tokens, np.int32))

    def record(self, logits: Tensor) -> None:
        """Call it before sampling alters them."""
        self._logprobs = logits.index_select(0, self._upload[self._rows_key]).log_softmax(dim=1)

    def pack(self, sample: Tensor) -> Tensor:
        """Each row's own token and its rivals, and then their logprobs."""
        chosen = torch.cat([sample.clamp(min=0), self._upload[self._prompt_tokens_key]])[
            self._upload[self._rows_key]
        ]
        tokens = torch.cat(
            [chosen[:, None].long(), self._logprobs.topk(self._width - 1).indices], dim=1
        )
        logprobs = self._logprobs.gather(1, tokens)
        del self._logprobs  # A long prompt has many of these, and each is large.
        return torch.cat([tokens.int(), logprobs.view(torch.int32)]).view(-1)

    def unpack(self, words: Ints) -> dict[int, Logprobs]:
        tokens, bits = words.reshape(2, -1, self._width)
        rows = zip(self._num_top.items(), tokens.tolist(), bits.view("f4").tolist(), strict=True)
        return {
            row: Logprobs(values[0], list(zip(ids, values, strict=True))[1 : 1 + count])
            for (row, count), ids, values in rows
        }
