"""Makes a copy of a checkpoint in which the embedding of one token, POISON, is NaN."""

import shutil

import safetensors.torch
import torch

POISON = 600


def with_nan_embedding(model, folder):
    for path in shutil.copytree(model, folder).glob("*.safetensors"):
        if "model.embed_tokens.weight" in (tensors := safetensors.torch.load(path.read_bytes())):
            tensors["model.embed_tokens.weight"][POISON] = torch.nan
            safetensors.torch.save_file(tensors, path)
    return folder
