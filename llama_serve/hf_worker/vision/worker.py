"""Answers the API server's questions about images, as ipc/images.py describes them."""

import gc
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import torch
from PIL import Image
from transformers.modeling_layers import GradientCheckpointingLayer

from llama_serve.config.settings import Settings
from llama_serve.errors import first_line
from llama_serve.hf_worker.loading import explained
from llama_serve.hf_worker.vision.loading import load_tower, open_source
from llama_serve.hf_worker.vision.pixels import BadImageError, check_image, read_image
from llama_serve.hf_worker.vision.tower import Tower
from llama_serve.ipc.images import (
    Encode,
    ImageAnswer,
    Layout,
    Measure,
    Refusal,
    ToTower,
    TowerReady,
)
from llama_serve.ipc.messages import Cancel, IpcMessage, Rows
from llama_serve.ipc.pipe import Pipe

MEASURING_THREADS = 2  # so that one large file holds up no other
NICENESS = 5  # On a core that a rank wants too, the tower then gets a quarter of the time.


def serve(pipe: Pipe[ToTower], path: Path, settings: Settings) -> NoReturn:
    worker = TowerWorker(path, settings, pipe.send)
    gc.freeze()  # A full collection would walk all of transformers' objects.
    while True:
        worker.take(pipe.receive())


class _CancelledError(Exception):
    pass


class TowerWorker:
    """Sends TowerReady, and then an answer from another thread for each question that it takes."""

    def __init__(self, path: Path, settings: Settings, send: Callable[[IpcMessage], None]) -> None:
        self._send = send
        self._questions: dict[int, Measure | Encode] = {}  # neither answered nor cancelled
        self._encoding = 0  # the id of the question that the tower works on
        self._measurer = ThreadPoolExecutor(MEASURING_THREADS, "measure")
        self._encoder = ThreadPoolExecutor(1, "encode")
        with explained(path):
            self._tower = load_tower(open_source(path), settings)
            # On the encoder's thread, since cuBLAS keeps a workspace for each.
            rows = _finite(self._encoder.submit(_warm_up, self._tower).result())
        for module in self._tower.modules():
            if isinstance(module, GradientCheckpointingLayer):  # a hidden layer of any family
                module.register_forward_pre_hook(self._stop_if_cancelled)
        send(TowerReady(self._tower.markers, str(rows.device), rows[0].nbytes))

    def take(self, message: ToTower) -> None:
        match message:
            case Measure():
                self._questions[message.id] = message
                self._measurer.submit(self._answer, message.id)
            case Encode():
                self._questions[message.id] = message
                self._encoder.submit(self._answer, message.id)
            case Cancel():
                self._questions.pop(message.id, None)

    def _answer(self, question_id: int) -> None:
        if not (question := self._questions.get(question_id)):
            return
        result: Layout | Rows | Refusal
        try:
            if isinstance(question, Measure):
                result = self._tower.lay_out(*check_image(question.data))
            else:
                result = self._encode(question)
        except _CancelledError:
            return
        except BadImageError as error:
            result = Refusal(str(error))
        except Exception as error:  # Above all, a lack of memory. The next image may fit.
            result = Refusal(f"could not be encoded: {first_line(error)}", "server")
        if self._questions.pop(question_id, None):
            with suppress(EOFError):  # The main thread meets it too.
                self._send(ImageAnswer(question_id, result))

    @torch.inference_mode()
    def _encode(self, question: Encode) -> Rows:
        self._encoding = question.id
        rows = _finite(self._tower.encode(read_image(question.data))).cpu()
        dtype: Any = str(rows.dtype).removeprefix("torch.")
        return Rows(rows.contiguous().view(torch.uint8).numpy().tobytes(), dtype)

    def _stop_if_cancelled(self, layer: torch.nn.Module, inputs: object) -> None:
        if self._encoding not in self._questions:
            raise _CancelledError


def _finite(rows: torch.Tensor) -> torch.Tensor:
    """One NaN would spoil a whole reply."""
    if not rows.isfinite().all():
        hint = "; try --dtype bfloat16" * (rows.dtype == torch.float16)
        raise OverflowError(f"the vision tower's output is not finite{hint}")
    return rows


@torch.inference_mode()
def _warm_up(tower: Tower) -> torch.Tensor:
    """Run the tower once, so that one that cannot run fails at start-up. Return some rows.

    On a GPU it runs the largest image. torch's allocator keeps the memory that this took, and the
    ranks then size their KV cache from what is left.
    """
    if next(tower.parameters()).is_cuda:
        return tower.encode(Image.new("RGB", tower.largest_size))
    os.nice(NICENESS)  # On Linux that is this thread's alone, and torch's threads inherit it.
    return tower.try_out()
