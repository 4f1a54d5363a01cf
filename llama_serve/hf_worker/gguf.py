"""Loads an embedding or rerank model from a GGUF file into transformers' class for it."""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
import transformers
from torch import Tensor, nn

from llama_serve.config.settings import Settings
from llama_serve.errors import FatalError
from llama_serve.files.gguf_architectures import PoolingName
from llama_serve.files.gguf_encoder import Classifier, Linear, read_encoder
from llama_serve.files.gguf_header import StoredTensor, read_header
from llama_serve.hf_worker.embed import EncoderSetup
from llama_serve.hf_worker.loading import claim_device
from llama_serve.hf_worker.pooling import Pooling
from llama_serve.ipc.messages import Kind, Vocabulary
from llama_serve.text.tokenizers.gguf_encoder import read_encoder_vocabulary

log = logging.getLogger(__name__)

CHUNK_ROWS = 4096  # decoded at a time, so that no large matrix is held twice
_SEGMENTS = "embeddings.token_type_embeddings.weight"
_MODES = {"mean": "mean", "cls": "cls", "last": "lasttoken"}  # as sentence-transformers names them


class GgufFile:
    is_encoder = True

    def __init__(self, path: Path, kind: Kind, settings: Settings) -> None:
        self._path = path
        self._settings = settings
        self._device = claim_device(settings)
        header = read_header(path)
        self._encoder = encoder = read_encoder(path, header, kind)
        self.quantization = encoder.quantization
        if (model_type := encoder.architecture.model_type) not in transformers.CONFIG_MAPPING:
            raise FatalError(
                f"{path}: transformers {transformers.__version__} does not know the architecture "
                f"{model_type!r}; upgrade it"
            )
        self._vocabulary = read_encoder_vocabulary(
            path, header.metadata, encoder.config["vocab_size"], settings.tokenizer_path
        )

    def vocabulary(self) -> Vocabulary:
        return self._vocabulary

    def load_model(self) -> Any:
        encoder, dtype = self._encoder, self._choose_dtype()
        weights = {name: read_tensor(tensor, dtype) for name, tensor in encoder.weights.items()}
        options = {}
        if not encoder.architecture.is_causal:
            options["add_pooling_layer"] = False
            weights.setdefault(_SEGMENTS, torch.zeros(1, encoder.config["hidden_size"]))
        config = transformers.AutoConfig.for_model(
            encoder.architecture.model_type, **encoder.config
        )
        model_class: Any = transformers.MODEL_MAPPING[type(config)]
        model, report = model_class.from_pretrained(
            None,
            config=config,
            state_dict=weights,
            dtype=dtype,
            output_loading_info=True,
            **options,
        )
        if missing := report["missing_keys"]:  # transformers would fill these with noise.
            raise FatalError(f"{self._path} has no tensor for transformers' {min(missing)}")
        return model.to(self._device).eval()

    def _choose_dtype(self) -> torch.dtype:
        """By default, the type that the original is published in, whatever the file's own is."""
        if self._settings.dtype != "auto":
            dtype: torch.dtype = getattr(torch, self._settings.dtype)
            return dtype
        is_fp32 = all(tensor.type == "F32" for tensor in self._encoder.weights.values())
        is_bf16 = self._encoder.architecture.is_causal and not is_fp32
        return torch.bfloat16 if is_bf16 else torch.float32

    def count_context(self, model: Any) -> tuple[int, int]:
        """Return the model's own context length, and the one to serve."""
        own: int = model.config.max_position_embeddings
        return own, min(self._settings.max_seq_len or own, own)

    def set_up_encoder(self, model: Any) -> EncoderSetup:
        encoder, is_causal = self._encoder, self._encoder.architecture.is_causal
        if not encoder.classifier:
            return EncoderSetup(Pooling([_MODES[self._choose_pooling()]]))
        if not is_causal and not encoder.classifier.dense:
            log.warning(
                "%s lacks BERT's pooler, which llama.cpp's converter drops, so its scores are not "
                "the original's; name the Hugging Face model that it was made from",
                self._path.name,
            )
        layers = _read_classifier(encoder.classifier, is_causal, self._device)
        pooling = Pooling(["lasttoken" if is_causal else "cls"], layers)
        # Without a pooler, follow llama.cpp, which gives both texts of a pair token type 0.
        has_segments = encoder.config.get("type_vocab_size", 1) > 1 and bool(
            encoder.classifier.dense
        )
        return EncoderSetup(pooling, has_segments)

    def _choose_pooling(self) -> PoolingName:
        stated, asked, name = self._encoder.pooling, self._settings.pooling, self._path.name
        if stated and asked not in (None, stated):
            log.warning("ignoring --pooling %s: %s states the pooling %s", asked, name, stated)
        if chosen := stated or asked:
            return chosen
        usual: PoolingName = "last" if self._encoder.architecture.is_causal else "mean"
        log.warning("%s states no pooling; using %s, unless --pooling names another", name, usual)
        return usual


def _read_classifier(
    classifier: Classifier, is_causal: bool, device: torch.device
) -> list[Callable[[Tensor], Tensor]]:
    """Return the layers from a pooled vector to a score. Of two classes, that is the log-odds."""

    def linear(stored: Linear) -> Callable[[Tensor], Tensor]:
        weight = read_tensor(stored.weight, torch.float32).to(device)
        bias = read_tensor(stored.bias, torch.float32).to(device) if stored.bias else None
        return partial(nn.functional.linear, weight=weight, bias=bias)

    layers = [linear(classifier.dense), torch.tanh] if classifier.dense else []
    layers.append(linear(classifier.output))
    if classifier.output.weight.shape[0] == 2:
        sign = -1 if is_causal else 1  # Qwen3-Reranker's classes are "yes", then "no".
        layers.append(lambda logits: sign * logits.diff(dim=1))
    return layers


def read_tensor(tensor: StoredTensor, dtype: torch.dtype) -> Tensor:
    """Decode a tensor into memory of its own, so that overwriting the file has no effect."""
    result = torch.empty(tensor.shape, dtype=dtype)
    rows = result.view(-1, tensor.shape[-1])
    row_bytes, type = tensor.num_bytes // len(rows), gguf.GGMLQuantizationType[tensor.type]
    with tensor.path.open("rb") as file:
        file.seek(tensor.start)
        for chunk in rows.split(CHUNK_ROWS):
            data = np.fromfile(file, np.uint8, len(chunk) * row_bytes)
            chunk.copy_(torch.from_numpy(gguf.dequantize(data.reshape(-1, row_bytes), type)))
    return result
