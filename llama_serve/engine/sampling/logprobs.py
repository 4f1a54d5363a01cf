"""Logprobs and top logprobs, for sampled tokens and for prompt tokens."""

import numpy as np
import torch
from torch import Tensor

from llama_serve.backends.transfer import Upload
from llama_serve.engine.scheduler import ScheduledStep
from llama_serve.ipc.messages import Logprobs
from llama_serve.parallel.step import Ints


class LogprobsGatherer:
    """Gathers the requested logprobs for one chunk of a step's logit rows.

    `record` and `pack` run on the device. `unpack` reads the packed words on the host, after the
    step's download.
    """

    def __init__(
        self, scheduled: ScheduledStep, rows: range, vocab_size: int, upload: Upload
    ) -> None:
        self._num_top: dict[int, int] = {}  # how many top logprobs to return, by row
        prompt_tokens = []  # Their rows come after the sampled rows.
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
        """Take the log-softmax. Call this before the sampler applies biases and masks in place."""
        self._logprobs = logits.index_select(0, self._upload[self._rows_key]).log_softmax(dim=1)

    def pack(self, sample: Tensor) -> Tensor:
        """Return int32 words: each row's chosen token and top tokens, then their logprobs' bits."""
        rows, prompt_tokens = self._upload[self._rows_key], self._upload[self._prompt_tokens_key]
        chosen = torch.cat([sample.clamp(min=0), prompt_tokens])[rows]
        top = self._logprobs.topk(self._width - 1).indices
        tokens = torch.cat([chosen[:, None].long(), top], dim=1)
        logprobs = self._logprobs.gather(1, tokens)
        del self._logprobs  # It is large, and a long prompt has many chunks.
        return torch.cat([tokens.int(), logprobs.view(torch.int32)]).view(-1)

    def unpack(self, words: Ints) -> dict[int, Logprobs]:
        """Turn the result of `pack` into Logprobs, by logit row."""
        tokens, bits = words.reshape(2, -1, self._width)
        rows = zip(self._num_top.items(), tokens.tolist(), bits.view("f4").tolist(), strict=True)
        return {
            row: Logprobs(values[0], list(zip(ids, values, strict=True))[1 : 1 + count])
            for (row, count), ids, values in rows
        }
