"""Runs one request's forward passes through transformers, and holds its KV cache."""

import inspect
import sys
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from llama_serve.errors import FatalError

CHUNK_TOKENS = {"cpu": 256, "cuda": 2048}  # per prefill pass, which also bounds memory
CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")  # by release and architecture


class Traits:
    """The facts that differ between architectures, found by running the model once."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.opening = _decoders_opening(model)
        self.can_skip_logits = "logits_to_keep" in inspect.signature(model.forward).parameters
        # Past this length LongRoPE changes its frequencies, so the cached keys are stale.
        rope = getattr(model.config, "rope_parameters", None) or {}
        is_long = rope.get("rope_type") == "longrope"
        self.short_tokens = rope["original_max_position_embeddings"] if is_long else sys.maxsize
        self.chunk_tokens = sys.maxsize
        probe = Context(self, [0])
        self.vocab_size: int = probe.read([0]).shape[1]
        # A recurrent layer's state may be good for only one more token at a time.
        layers = {type(x) for cache in probe.caches.values() for x in getattr(cache, "layers", ())}
        if layers and layers <= {DynamicLayer, DynamicSlidingWindowLayer} and not self.opening:
            self.chunk_tokens = CHUNK_TOKENS[model.device.type]


class Context:
    def __init__(self, traits: Traits, prompt: list[int]) -> None:
        self.num_read = 0
        self.caches: dict[str, Any] = {}
        self._traits = traits
        self._prompt = prompt
        self._inputs: dict[str, Any] = {"use_cache": True}

    def read(self, tokens: list[int], every_row: bool = False) -> Tensor:
        """Compute the next chunk of the sequence, and return logits: [rows, vocabulary]."""
        traits = self._traits
        start = self.num_read if self.caches else 0
        stop = start + traits.chunk_tokens
        if start <= traits.short_tokens < len(tokens):
            start, stop, self.caches = 0, traits.short_tokens + 1, {}
        self.num_read = min(stop, len(tokens))
        if not traits.opening:
            inputs = {"input_ids": self._ids(tokens[start:stop])}
        else:
            if "encoder_outputs" not in self._inputs:
                encoder = traits.model.get_encoder()
                self._inputs["encoder_outputs"] = encoder(input_ids=self._ids(self._prompt))
            new = tokens[start:] if start else traits.opening + tokens[len(self._prompt) :]
            inputs = {"decoder_input_ids": self._ids(new)}
        num_rows = self.num_read - start if every_row else 1
        rows = {"logits_to_keep": num_rows} if traits.can_skip_logits else {}
        result = traits.model(**inputs, **rows, **self._inputs, **self.caches)
        self.caches = {name: value for name, value in result.items() if name in CACHE_NAMES}
        logits: Tensor = result.logits[0, -num_rows:].float()
        return logits

    def _ids(self, tokens: list[int]) -> Tensor:
        return torch.tensor([tokens], device=self._traits.model.device)


def _decoders_opening(model: Any) -> list[int]:
    """The tokens that an encoder-decoder's reply follows. A causal model has none."""
    if not model.config.is_encoder_decoder:
        return []
    config = model.generation_config
    start = config.decoder_start_token_id
    if (start := config.bos_token_id if start is None else start) is None:
        raise FatalError(f"{model.name_or_path}: its config has no decoder_start_token_id")
    return [start] if config.forced_bos_token_id is None else [start, config.forced_bos_token_id]
