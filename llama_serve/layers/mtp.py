"""Heads for multi-token prediction (MTP): one more hidden layer, trained to draft tokens.

A head's row joins a token's embedding to the model's hidden state at the token before, and predicts
the token after. It uses the model's embedding and LM head, and ranks split its layer as usual.
"""

from typing import NamedTuple

from torch import Tensor

from llama_serve.backends.base import AnyBackend
from llama_serve.layers.block import Block, Carried
from llama_serve.layers.loader import Loader, TensorSlice
from llama_serve.layers.streams import StreamMixer, Streams


class MtpNames(NamedTuple):
    """A head's modules, besides its layer."""

    embedding_norm: str
    hidden_norm: str
    # The projection of the two normed inputs side by side, the embedding first. Or one for each.
    projection: str | tuple[str, str]
    output: str  # the norm or the mixer before the LM head

    def list_projections(self, load: Loader, width: int) -> list[TensorSlice]:
        """Return the embedding's matrix and the hidden state's. Their results are added."""
        names, rows = self.projection, range(width)
        if isinstance(names, str):
            name, halves = f"{load.prefix}{names}.weight", (rows, range(width, 2 * width))
            return [TensorSlice(name, (width, 2 * width), rows, half) for half in halves]
        return [TensorSlice(f"{load.prefix}{name}.weight", (width, width), rows) for name in names]


class MtpHead:
    """It reads the model's hidden states after the final norm, and gives its own after a norm."""

    reads_streams = False

    def __init__(self, load: Loader, names: MtpNames, hidden_size: int, block: Block) -> None:
        self.block, self.width = block, hidden_size
        self.embedding_norm = load.norm(names.embedding_norm, hidden_size)
        self.hidden_norm = load.norm(names.hidden_norm, hidden_size)
        parts = names.list_projections(load, hidden_size)
        self.from_embedding, self.from_hidden = (load.store.matrix([part], []) for part in parts)
        self.norm = load.norm(names.output, hidden_size)

    def join(self, ops: AnyBackend, embeddings: Tensor, hidden: Tensor) -> Carried:
        """Return the input of the head's layer."""
        x = ops.linear(ops.rms_norm(embeddings, self.embedding_norm), self.from_embedding)
        y = ops.linear(ops.rms_norm(hidden, self.hidden_norm), self.from_hidden)
        return Carried(None, ops.add(x, y))

    def finish(self, ops: AnyBackend, carried: Carried) -> Tensor:
        """Return the head's hidden states. For a further draft token they stand for the model's."""
        return ops.add_norm(carried.update, carried.hidden, self.norm, carried.join)[0]

    def normalize(self, ops: AnyBackend, hidden: Tensor) -> Tensor:
        """Return the LM head's input."""
        return hidden


class StreamMtpHead:
    """The same for several residual streams. It reads and gives them unmixed."""

    reads_streams = True

    def __init__(self, load: Loader, names: MtpNames, streams: Streams, block: Block) -> None:
        self.block, self.width, self.streams = block, streams.width, streams
        self.embedding_norm = load.norm(names.embedding_norm, streams.hidden_size)
        self.hidden_norm = load.norm(names.hidden_norm, streams.width)
        of_embedding, of_hidden = names.list_projections(load, streams.hidden_size)
        self.from_embedding = load.store.matrix([of_embedding], [])
        count = streams.num_streams
        self.from_hidden = load.store.stack([[of_hidden]] * count, count)
        self.mixer = StreamMixer(load / names.output, streams, injects=False)

    def join(self, ops: AnyBackend, embeddings: Tensor, hidden: Tensor) -> Carried:
        x = ops.linear(ops.rms_norm(embeddings, self.embedding_norm), self.from_embedding)
        normed, _ = self.streams.settle(ops, Carried(None, hidden), self.hidden_norm)
        return Carried(ops.linear_by_head(normed, self.from_hidden), x)

    def finish(self, ops: AnyBackend, carried: Carried) -> Tensor:
        return self.streams.settle(ops, carried, None)[1]

    def normalize(self, ops: AnyBackend, hidden: Tensor) -> Tensor:
        return self.mixer(ops, Carried(None, hidden))[0]


AnyMtpHead = MtpHead | StreamMtpHead
