"""Run under torchrun: saves the fp32 logits of GGUF files, and of folders under --quantize int4.

usage: on_ranks.py RESULTS_FILE MODEL...
"""

import sys
from pathlib import Path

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

    return {(str(p), name): logits(Path(p), name) for p in paths for name in drive.BACKENDS}


if __name__ == "__main__":
    torch.set_num_threads(1)
    group = Group.join(torch.device("cpu"), timeout_s=300)
    results = compute(sys.argv[2:], group)
    if group.rank == 0:
        torch.save(results, sys.argv[1])
    group.leave()
