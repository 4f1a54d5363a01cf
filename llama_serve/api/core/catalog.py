"""The models being served, and which of them a request is for."""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, TypeVar

import flask
import msgspec

from llama_serve.api.core.engine_client import EngineLink
from llama_serve.api.core.metrics import Metrics
from llama_serve.api.http.body import Json, read_body
from llama_serve.api.http.errors import ApiError
from llama_serve.api.http.routing import NAME_IN_PATH
from llama_serve.api.http.wildcards import matches
from llama_serve.config.settings import Role, Settings
from llama_serve.errors import InputError
from llama_serve.files.gguf_header import parts_of
from llama_serve.ipc.messages import Ready, Sampling
from llama_serve.text.chat.infill_formats import parse_infill
from llama_serve.text.load import ModelText

# In llama-server's form, "b<build>-<commit>", with the build whose protocol this server follows.
FINGERPRINT = "b9222-llama_serve"
MAX_NAME_LENGTH = 256  # of a model's name, as quoted in an error
_WEIGHTS = (".safetensors", ".pth", ".bin", ".gguf")

Need = Role | Literal["any"]
_View = TypeVar("_View", bound=Callable[..., flask.Response])

# The roles that can meet each need, best first.
_ROLES: dict[Need, tuple[Role, ...]] = {
    "chat": ("chat", "infill"),
    "infill": ("infill", "chat"),
    "embedding": ("embedding",),
    "rerank": ("rerank",),
    "any": ("chat", "infill", "embedding", "rerank"),
}


@dataclass(frozen=True, kw_only=True, eq=False)
class Model:
    """Any model that a request can name, local or remote."""

    name: str
    role: Role
    settings: Settings  # this model's own, over the server's
    metrics: Metrics = field(default_factory=Metrics)
    created: int = field(default_factory=lambda: int(time.time()))

    @property
    def max_seq_len(self) -> int | None:
        """The context length. For a remote model it is known only from the settings."""
        return self.settings.max_seq_len


@dataclass(frozen=True, kw_only=True, eq=False)
class LocalModel(Model):
    """A model that this server runs, on its ranks or in a transformers worker."""

    folder: str
    limits: Ready
    link: EngineLink
    index: int = 0  # among the models behind its link
    # The size of each weights file at the start. The files may change or go while the model runs.
    file_sizes: dict[Path, int] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        place = Path(self.folder)
        for path in parts_of(place) if place.is_file() else sorted(place.glob("*")):
            if path.suffix in _WEIGHTS:
                with suppress(OSError):
                    self.file_sizes[path] = path.stat().st_size

    @property
    def max_seq_len(self) -> int:
        return self.limits.max_seq_len


@dataclass(frozen=True, kw_only=True, eq=False)
class ServedModel(LocalModel):
    """A local model that generates text."""

    text: ModelText

    def default_sampling(self, dialect_defaults: Sampling) -> Sampling:
        """The sampling defaults: flags first, then generation_config.json, then the dialect's."""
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
    """The model that the current request is for."""
    model: ServedModel = flask.g.model
    return model


class Catalog:
    def __init__(self, takes_members: bool = False) -> None:
        self.takes_members = takes_members
        self._models: dict[str, Model] = {}  # replaced and never changed, so readers need no lock
        self._departed: dict[str, Model] = {}  # Their names get 503, not another model.
        self._lock = threading.Lock()

    @property
    def models(self) -> list[Model]:
        return list(self._models.values())

    def get(self, name: str) -> Model | None:
        return self._models.get(name.lower())

    def add(self, model: Model) -> None:
        with self._lock:
            if self.get(model.name):
                raise InputError(f"two models have the name {model.name}")
            self._models = self._models | {model.name.lower(): model}

    def remove(self, name: str) -> None:
        with self._lock:
            if model := self.get(name):
                self._departed = self._departed | {name.lower(): model}
            self._models = {key: each for key, each in self._models.items() if key != name.lower()}

    def choose(self, asked: str, need: Need) -> Model:
        """The model that answers to the name `asked`, which may be empty, and can meet `need`."""
        models, name = self.models, asked.lower().removesuffix(":latest")  # Ollama's default tag
        is_fim = need in ("chat", "infill", "any") and "fim" in (name[:3], name[-3:])
        roles = _ROLES["infill" if is_fim else need]
        if named := self.get(asked) or self.get(name) or _aliased(models, asked, name):
            if named.role not in _ROLES[need]:
                raise InputError(
                    f"model: {named.name} has the role {named.role}, and this route needs {need}"
                )
            return named

        able = [model for role in roles for model in models if model.role == role]
        if not able:
            if self.takes_members:
                raise ApiError(503, f"No server with a model for {roles[0]} has registered")
            raise ApiError(
                501, f"This server has no model for {roles[0]}; see docs/configuration.md"
            )
        of_kind = [model for model in able if model.role == able[0].role]
        if not name:
            return of_kind[0]
        if likely := next((m for m in (of_kind if is_fim else able) if _answers_to(m, name)), None):
            return likely
        for key, gone in self._departed.items():
            if not self.get(key) and (name == key or _answers_to(gone, name)):
                raise ApiError(503, f"No server with the model {gone.name} is registered now")
        if is_fim or len(of_kind) == 1:
            return of_kind[0]
        names = ", ".join(model.name for model in able)
        message = f"model {asked[:MAX_NAME_LENGTH]!r} not found; name one of: {names}"
        raise ApiError(404, message, param="model")

    def choose_for_request(self, need: Need) -> Model:
        request = flask.request
        body = read_body() if request.method == "POST" else {}
        names = request.environ.get(NAME_IN_PATH), body.get("model"), request.args.get("model")
        name = next((name for name in names if name and isinstance(name, str)), "")
        return self.choose(name, "infill" if need == "chat" and _is_infill(body) else need)


def _aliased(models: Sequence[Model], *names: str) -> Model | None:
    wanted = {name.lower() for name in names}
    return next((m for m in models if wanted & {a.lower() for a in m.settings.aliases}), None)


def _answers_to(model: Model, name: str) -> bool:
    """Whether `name` matches a wildcard alias, or the weights' name, which models may share."""
    settings = model.settings
    return name == (settings.model or "").lower() or matches(name, settings.aliases)


def _is_infill(body: Json) -> bool:
    prompt = body.get("prompt")
    first = prompt[0] if isinstance(prompt, list) and prompt else prompt
    return bool(body.get("suffix") or (isinstance(first, str) and parse_infill(first)))


def needs(need: Need) -> Callable[[_View], _View]:
    """Mark a view as needing a model of this kind, which it then finds in `flask.g.model`."""

    def mark(view: _View) -> _View:
        vars(view)["need"] = need
        return view

    return mark


def need_of(view: object) -> Need | None:
    need: Need | None = getattr(view, "need", None)
    return need


def current_catalog() -> Catalog:
    catalog: Catalog = flask.current_app.extensions["catalog"]
    return catalog
