"""The models being served, and which of them a request is for."""

import copy
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from queue import SimpleQueue
from typing import Literal, NamedTuple, TypeVar

import flask
import msgspec

from llama_serve.api.core.caller import Caller
from llama_serve.api.core.engine_client import EngineLink
from llama_serve.api.core.metrics import Metrics
from llama_serve.api.core.vision.model import Vision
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
State = Literal["unloaded", "loading", "loaded", "unloading"]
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
    state: State = "loaded"

    @property
    def max_seq_len(self) -> int | None:
        """The context length. Unless the model runs here now, only the settings can tell."""
        return self.settings.max_seq_len

    @property
    def sees_images(self) -> bool:
        return False

    def can_meet(self, need: Need) -> bool:
        return self.role in _ROLES[need]

    def require(self, need: Need) -> None:
        if not self.can_meet(need):
            raise InputError(
                f"model: {self.name} has the role {self.role}, and this route needs {need}"
            )


@dataclass(frozen=True, kw_only=True, eq=False)
class UnloadedModel(Model):
    """A model that this server can run, but that takes no jobs now."""

    state: State = "unloaded"
    failure: str = ""  # why it last failed to load, or died
    is_role_known: bool = True  # False if only a download would tell
    file_sizes: dict[Path, int] = field(default_factory=dict)
    has_tower: bool = False  # as far as its files or its last load tell

    @property
    def sees_images(self) -> bool:
        return self.has_tower

    def can_meet(self, need: Need) -> bool:
        return not self.is_role_known or super().can_meet(need)


@dataclass(frozen=True, kw_only=True, eq=False)
class LocalModel(Model):
    """A model that this server runs, on its ranks or in a transformers worker."""

    folder: str
    limits: Ready
    link: EngineLink
    index: int = 0  # its id among the models behind its link
    # As they were when it loaded. The files may change or go while the model runs.
    file_sizes: dict[Path, int] = field(default_factory=dict)
    unload: Callable[[], None] = lambda: None  # frees its memory; it must have no jobs left

    @property
    def max_seq_len(self) -> int:
        return self.limits.max_seq_len

    def drop_word_cache(self) -> None:
        """See `text/tokenizers/word_cache.py`."""
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True, eq=False)
class ServedModel(LocalModel):
    """A local model that generates text."""

    text: ModelText
    vision: Vision | None = None

    @property
    def sees_images(self) -> bool:
        return self.vision is not None

    def drop_word_cache(self) -> None:
        self.text.tokenizer.drop_word_cache()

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


def describe_state(model: Model) -> Json:
    """Return llama-server's `status` of a model."""
    failure = model.failure if isinstance(model, UnloadedModel) else ""
    return {"value": model.state} | ({"failed": True, "error": failure} if failure else {})


def measure_files(place: Path) -> dict[Path, int]:
    """Return the size of each weights file of the model in a folder or a GGUF file."""
    sizes = {}
    for path in parts_of(place) if place.is_file() else sorted(place.glob("*")):
        if path.suffix in _WEIGHTS:
            with suppress(OSError):
                sizes[path] = path.stat().st_size
    return sizes


def current_model() -> ServedModel:
    """The model that the current request is for."""
    model: ServedModel = flask.g.model
    return model


class Change(NamedTuple):
    model: Model
    is_gone: bool = False


class Catalog:
    def __init__(self, takes_members: bool = False) -> None:
        self.takes_members = takes_members
        self._models: dict[str, Model] = {}  # replaced and never changed, so readers need no lock
        self._departed: dict[str, Model] = {}  # Their names get 503, not another model.
        self._forbidden: list[Model] = []  # to the caller whose view this is
        self._watchers: set[SimpleQueue[Change]] = set()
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
            self._put(model)

    def put(self, model: Model) -> None:
        """Add a model, or let it take the place of the one with its name."""
        with self._lock:
            self._put(model)

    def remove(self, name: str, may_return: bool = True) -> None:
        with self._lock:
            if not (model := self.get(name)):
                return
            if may_return:
                self._departed = self._departed | {name.lower(): model}
            self._models = {key: each for key, each in self._models.items() if each is not model}
            self._tell(Change(model, is_gone=True))

    def arrange(self, names: Sequence[str]) -> None:
        """Put these models first, in this order. The first of a role is that role's default."""
        with self._lock:
            self._models = {key: self._models[key] for key in map(str.lower, names)} | self._models

    @contextmanager
    def watch(self) -> Iterator[SimpleQueue[Change]]:
        """Yield a queue that has every model, and then gets each change of a model's state."""
        changes: SimpleQueue[Change] = SimpleQueue()
        with self._lock:
            for model in self.models:
                changes.put(Change(model))
            self._watchers.add(changes)
        try:
            yield changes
        finally:
            with self._lock:
                self._watchers.remove(changes)

    def _put(self, model: Model) -> None:
        earlier = self.get(model.name)
        self._models = self._models | {model.name.lower(): model}
        if not earlier or earlier.state != model.state:
            self._tell(Change(model))

    def _tell(self, change: Change) -> None:
        for watcher in self._watchers:
            watcher.put(change)

    def seen_by(self, caller: Caller) -> "Catalog":
        """Return the catalog as it is now, with only the models that the caller may use."""
        if not caller.models:
            return self
        view = copy.copy(self)
        view._forbidden = [model for model in view.models if not caller.may_use(model.name)]
        view._models = {key: m for key, m in view._models.items() if m not in view._forbidden}
        return view

    def find(self, asked: str) -> Model | None:
        """The model with this very name or alias, where `choose` would also make a guess."""
        name = asked.lower().removesuffix(":latest")  # Ollama's default tag
        for model in self._forbidden:
            if model.name.lower() in (name, asked.lower()) or _aliased([model], asked, name):
                raise ApiError(403, f"This key may not use the model {model.name}", param="model")
        return self.get(asked) or self.get(name) or _aliased(self.models, asked, name)

    def choose(self, asked: str, need: Need) -> Model:
        """The model that answers to the name `asked`, which may be empty, and can meet `need`."""
        models, name = self.models, asked.lower().removesuffix(":latest")
        is_fim = need in ("chat", "infill", "any") and "fim" in (name[:3], name[-3:])
        roles = _ROLES["infill" if is_fim else need]
        if named := self.find(asked):
            named.require(need)
            return named

        able = [model for role in roles for model in models if model.role == role]
        if not able:
            if any(model.role in roles for model in self._forbidden):
                raise ApiError(
                    403, f"This key's list of models has none for {roles[0]}", param="model"
                )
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
        if meant := next((model for model in self._forbidden if _answers_to(model, name)), None):
            raise ApiError(403, f"This key may not use the model {meant.name}", param="model")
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
    """The models that the current request's key may use."""
    catalog: Catalog = flask.current_app.extensions["catalog"]
    return catalog.seen_by(meter.caller) if (meter := flask.g.get("meter")) else catalog
