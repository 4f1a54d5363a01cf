"""Loads the model, then answers jobs as the engine does. While there are none, it blocks."""

import gc
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

import torch

from llama_serve.config.settings import Settings
from llama_serve.hf_worker.embed import Embedder
from llama_serve.hf_worker.generate import TextGenerator
from llama_serve.hf_worker.gguf import GgufFile
from llama_serve.hf_worker.loading import ModelFolder, explained
from llama_serve.ipc.messages import (
    Cancel,
    IpcMessage,
    Job,
    Load,
    Occupancy,
    Outputs,
    Ready,
    ToWorker,
)
from llama_serve.ipc.pipe import Pipe
from llama_serve.text.load import read_worker_text


@torch.inference_mode()
def serve(pipe: Pipe[ToWorker], load: Load, settings: Settings) -> NoReturn:
    worker = start(load, settings, pipe.send)
    gc.freeze()  # A full collection would walk all of transformers' objects.
    told = Occupancy()
    while True:
        if not worker.is_busy or pipe.poll():
            match pipe.receive():
                case Job() as job:
                    worker.add(job)
                case Cancel(id=job_id):
                    worker.remove(job_id)
            if pipe.poll():
                continue
        outputs = worker.step()
        if (occupancy := worker.occupancy) != told or outputs:
            pipe.send(Outputs(outputs, {0: occupancy}))
            told = occupancy


@torch.inference_mode()
def start(
    load: Load, settings: Settings, send: Callable[[IpcMessage], None]
) -> Embedder | TextGenerator:
    """Load the model and run it once, so that a model that cannot run fails at start-up."""
    folder = Path(load.folder)
    worker: Embedder | TextGenerator
    with explained(folder):
        files = (GgufFile if folder.is_file() else ModelFolder)(folder, load.kind, settings)
        send(vocabulary := files.vocabulary())  # The API server reads it meanwhile.
        model = files.load_model()
        trained_seq_len, max_seq_len = files.count_context(model)
        if files.is_encoder:
            worker = Embedder(model, files.set_up_encoder(model), settings.max_batch_size)
        else:
            text = read_worker_text(folder, settings, vocabulary.tokenizer_json, load.kind)
            worker = TextGenerator(model, text, max_seq_len, settings.max_batch_size)
    ready = Ready(
        backend="transformers",
        dtype=str(model.dtype).removeprefix("torch."),
        num_ranks=1,
        vocab_size=worker.vocab_size,
        max_seq_len=max_seq_len,
        trained_seq_len=trained_seq_len,
        max_batch_size=worker.max_batch_size,
        kv_cache_tokens=0 if files.is_encoder else worker.max_batch_size * max_seq_len,
        quantization=files.quantization,
        embedding_size=worker.width if isinstance(worker, Embedder) else 0,
        device=str(model.device),
    )
    send(ready)
    return worker
