"""The fp32 logits of GGUF files, and of folders under --quantize int4, on one rank or several."""

import torch

from llama_serve.layers.decoder import Decoder
from llama_serve.parallel.group import Group
from tests.models.on_ranks import TEXT
from tests.support import drive
from tests.support.tiny_gguf import open_quantized


@torch.inference_mode()
def compute(paths, group=drive.ALONE):
    def logits(path, backend):
        checkpoint = open_quantized(path, "int4" if path.is_dir() else None)
        ops = drive.make_backend(backend, torch.float32, group)
        return drive.all_logits(Decoder(checkpoint, ops), TEXT)

    return {(str(p), name): logits(p, name) for p in paths for name in drive.BACKENDS}


def compute_together(paths):
    group = Group.join(torch.device("cpu"), timeout_s=300)
    results = compute(paths, group)
    group.leave()
    return results
