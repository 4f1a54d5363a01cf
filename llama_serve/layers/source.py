"""A decoder before it is loaded: its family, its config and where its weights come from."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import torch

from llama_serve.layers.config import DecoderConfig
from llama_serve.layers.family import AnyFamily
from llama_serve.layers.loader import Loader, Store
from llama_serve.layers.lora import Lora
from llama_serve.layers.manifest import Manifest, dry_run
from llama_serve.layers.mtp import AnyMtpHead
from llama_serve.layers.rope import Rope
from llama_serve.layers.rope_override import RopeOverride
from llama_serve.layers.tracing import require_only_ops
from llama_serve.parallel.sharding import Shard
from llama_serve.quant.format import ALL_FORMATS
from llama_serve.weights.checkpoint import Checkpoint
from llama_serve.weights.quantize_on_load import QuantizingCheckpoint
from llama_serve.weights.random import RandomCheckpoint

ONE_RANK = Shard(0, 1)


@dataclass(frozen=True)
class ModelSource:
    family: AnyFamily
    config: DecoderConfig
    checkpoint: Checkpoint
    rope_override: RopeOverride = field(default_factory=RopeOverride)
    lora: Lora = field(default_factory=Lora)

    @classmethod
    def random(
        cls,
        family: AnyFamily,
        config: DecoderConfig,
        dtype: torch.dtype,
        device: torch.device | str = "cpu",
    ) -> "ModelSource":
        whole = dry_run(family, config, ONE_RANK, range(config.num_hidden_layers))
        checkpoint = RandomCheckpoint(whole.shapes, dtype, device, whole.zero_centred)
        return cls(family, config, checkpoint)

    def quantized(self, formats: tuple[str, str], device: torch.device | None = None) -> Self:
        """The same model, rounded as it loads. `formats` is as in quantize_on_load.CHOICES."""
        whole = self.whole
        shapes = {n: shape for n, shape in whole.matrix_shapes.items() if n not in whole.unrounded}
        rounded = QuantizingCheckpoint(self.checkpoint, shapes, formats, device)
        return replace(self, checkpoint=rounded)

    def adjust_rope(self, rope: Rope) -> Rope:
        return self.rope_override.apply(self.config, rope)

    @property
    def trained_seq_len(self) -> int:
        """The context length that the model is made for, as `rope_override` stretches it."""
        return self.rope_override.stretch(self.config)

    @cached_property
    def whole(self) -> Manifest:
        """The manifest of the whole model, as one rank would hold it."""
        return self._dry_run(ONE_RANK, range(self.config.num_hidden_layers))

    def manifest(self, shard: Shard) -> Manifest:
        """One rank's part. Raises FatalError if the model cannot be split that far."""
        config = self.config
        # The first stage also runs the head. A matmul's time is taken to follow its size.
        layer_weights = self.whole.num_active_weights / config.num_hidden_layers
        head_cost = config.vocab_size * config.hidden_size / layer_weights
        return self._dry_run(shard, shard.layers(config.num_hidden_layers, head_cost))

    def count_weight_bytes(self, manifest: Manifest, dtype: torch.dtype, input_unit: int) -> int:
        """The memory for a rank's weights, with its adapters'. `input_unit` is the back end's."""
        format_of, padding_of = self.checkpoint.format_of, self.checkpoint.padding_of
        adapters = self.lora.count_run_time_weights(manifest.matmuls, format_of) * dtype.itemsize
        return manifest.weight_bytes(format_of, dtype, input_unit, padding_of) + adapters

    def list_formats(self) -> list[str]:
        """The names of the quantized formats in use."""
        used = set(map(self.checkpoint.format_of, self.whole.matrix_shapes))
        return [name for name, format in ALL_FORMATS.items() if format in used]

    def _dry_run(self, shard: Shard, layers: range) -> Manifest:
        has_bias = self.checkpoint.has_bias
        return dry_run(self.family, self.config, shard, layers, has_bias, self.adjust_rope)


class MtpSource(ModelSource):
    """A model's MTP head before it is loaded. Its manifests have the head's tensors alone."""

    def build(self, store: Store, shard: Shard) -> AnyMtpHead:
        config, has_bias = self.config, self.checkpoint.has_bias
        load = Loader(store, shard, config.rms_norm_eps, has_bias, self.adjust_rope)
        assert self.family.mtp
        return self.family.mtp(config, replace(load, layer=config.num_hidden_layers))

    @property
    def width(self) -> int:
        """Of the hidden state that each KV block keeps for the head."""
        return self.build(Manifest(range(0)), ONE_RANK).width

    def _dry_run(self, shard: Shard, layers: range) -> Manifest:
        manifest = Manifest(range(layers.stop, layers.stop + 1))
        for residual in self.build(manifest, shard).block:
            require_only_ops(residual.layer)
            if spec := residual.layer.cache_spec:
                manifest.cache_specs.append(spec)
        return manifest
