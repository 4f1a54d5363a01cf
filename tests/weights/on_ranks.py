"""The fp32 logits of GGUF files, and of folders under --quantize int4, on one rank or several."""

import torch

from llama_serve.models.decoder import Decoder
from llama_serve.parallel.group import Group
from llama_serve.weights.locate import open_checkpoint
from tests.engine import drive
from tests.engine.on_ranks import TEXT


@torch.inference_mode()
def compute(paths, group=drive.ALONE):
    def logits(path, backend):
        checkpoint = open_checkpoint(path, "int4" if path.is_dir() else None)
        ops = drive.make_backend(backend, torch.float32, group)
        return drive.all_logits(Decoder(checkpoint, ops), TEXT)

    return {(str(p), name): logits(p, name) for p in paths for name in drive.BACKENDS}


def compute_together(paths):
    group = Group.join(torch.device("cpu"), timeout_s=300)
    results = compute(paths, group)
    group.leave()
    return results
