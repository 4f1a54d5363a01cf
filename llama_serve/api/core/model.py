"""A model being served, as the dialects see it: its text side, limits, defaults and engine."""

import time
from dataclasses import dataclass, field

import flask
import msgspec

from llama_serve.api.core.engine_client import EngineLink
from llama_serve.api.core.metrics import Metrics
from llama_serve.config.settings import Role, Settings
from llama_serve.ipc.messages import Ready, Sampling
from llama_serve.text.load import ModelText

# In llama-server's form, "b<build>-<commit>", with the build whose protocol this server follows.
FINGERPRINT = "b9222-llama_serve"


@dataclass(frozen=True, kw_only=True, eq=False)
class Model:
    """Whatever a request can name."""

    name: str
    role: Role
    settings: Settings  # its own
    metrics: Metrics = field(default_factory=Metrics)
    created: int = field(default_factory=lambda: int(time.time()))

    @property
    def max_seq_len(self) -> int | None:
        """Another server keeps its limits to itself."""
        return self.settings.max_seq_len


@dataclass(frozen=True, kw_only=True, eq=False)
class LocalModel(Model):
    """One that this server runs, on its ranks or in a side process."""

    folder: str
    limits: Ready
    link: EngineLink
    index: int = 0  # among the models behind its link

    @property
    def max_seq_len(self) -> int:
        return self.limits.max_seq_len


@dataclass(frozen=True, kw_only=True, eq=False)
class ServedModel(LocalModel):
    """A local model that writes text."""

    text: ModelText

    def default_sampling(self, dialect_defaults: Sampling) -> Sampling:
        """Flags come first, then the model's generation_config.json, then the dialect's habits."""
        config = self.text.generation_config
        layers = (
            {"temperature": 0.2, "top_p": 0.95},
            {
                "temperature": config.temperature,
                "top_k": config.top_k,
                "top_p": config.top_p,
                "min_p": config.min_p,
                "repeat_penalty": config.repetition_penalty,
            },
            {name: getattr(self.settings, name, None) for name in Sampling.__struct_fields__},
        )
        given = {name: v for layer in layers for name, v in layer.items() if v is not None}
        return msgspec.structs.replace(dialect_defaults, **given)


def current_model() -> ServedModel:
    """The model that the request in hand is for."""
    model: ServedModel = flask.g.model
    return model
