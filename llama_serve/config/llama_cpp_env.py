"""llama-server's environment variables: LLAMA_API_KEY, LLAMA_ARG_* and other LLAMA_*.

The names are those of llama.cpp's common/arg.cpp. A variable gives a setting that neither a flag
nor the config file gives. Keys are the exception: they add to the other keys, as in llama-server.

A variable may be left over from another program, so one that we cannot honour is named in the log
and does not stop the start, unless the server would then be open. No value is ever logged.
"""

import csv
import json
import logging
import os
from collections.abc import Mapping

from llama_serve.config import llama_cpp_flags
from llama_serve.config.file import Values, overlay, read_layer
from llama_serve.config.key_file import read_key_file
from llama_serve.config.settings import FALSE, TRUE, Settings, make_settings
from llama_serve.errors import FatalError

CACHE_TYPES = {"LLAMA_ARG_CACHE_TYPE_K": "-ctk", "LLAMA_ARG_CACHE_TYPE_V": "-ctv"}
# If two variables give the same setting, the later one wins, as in llama-server.
FLAGS = {
    "LLAMA_ARG_MODEL": "--model",
    "LLAMA_ARG_HF_REPO": "--hf-repo",
    "LLAMA_ARG_HF_FILE": "--hf-file",
    "LLAMA_ARG_MMPROJ_AUTO": "--mmproj-auto",
    "LLAMA_ARG_NO_MMPROJ_AUTO": "--no-mmproj",
    "LLAMA_ARG_NO_MMPROJ": "--no-mmproj",  # the previous one's older name
    "LLAMA_ARG_MMPROJ": "--mmproj",
    "LLAMA_ARG_MMPROJ_URL": "--mmproj-url",
    "LLAMA_ARG_MMPROJ_OFFLOAD": "--mmproj-offload",
    "LLAMA_ARG_NO_MMPROJ_OFFLOAD": "--no-mmproj-offload",
    "LLAMA_ARG_IMAGE_MAX_TOKENS": "--image-max-tokens",
    "LLAMA_ARG_ALIAS": "--alias",
    "LLAMA_ARG_EMBEDDINGS": "--embeddings",
    "LLAMA_ARG_RERANKING": "--reranking",
    "LLAMA_ARG_POOLING": "--pooling",
    "LLAMA_ARG_CHAT_TEMPLATE": "--chat-template",
    "LLAMA_ARG_CHAT_TEMPLATE_FILE": "--chat-template-file",
    "LLAMA_CHAT_TEMPLATE_KWARGS": "--chat-template-kwargs",  # the next one's older name
    "LLAMA_ARG_CHAT_TEMPLATE_KWARGS": "--chat-template-kwargs",
    "LLAMA_ARG_REASONING": "--reasoning",
    "LLAMA_ARG_OFFLINE": "--offline",
    "LLAMA_ARG_ROPE_SCALING_TYPE": "--rope-scaling",
    "LLAMA_ARG_ROPE_SCALE": "--rope-scale",
    "LLAMA_ARG_ROPE_FREQ_BASE": "--rope-freq-base",
    "LLAMA_ARG_ROPE_FREQ_SCALE": "--rope-freq-scale",
    "LLAMA_ARG_YARN_ORIG_CTX": "--yarn-orig-ctx",
    "LLAMA_ARG_YARN_EXT_FACTOR": "--yarn-ext-factor",
    "LLAMA_ARG_YARN_ATTN_FACTOR": "--yarn-attn-factor",
    "LLAMA_ARG_YARN_BETA_FAST": "--yarn-beta-fast",
    "LLAMA_ARG_YARN_BETA_SLOW": "--yarn-beta-slow",
    "LLAMA_ARG_THREADS": "-t",
    "LLAMA_ARG_TENSOR_SPLIT": "--tensor-split",
    "LLAMA_ARG_CPU_MOE": "--cpu-moe",
    "LLAMA_ARG_N_CPU_MOE": "--n-cpu-moe",
    **CACHE_TYPES,
    "LLAMA_ARG_CTX_SIZE": "--ctx-size",
    "LLAMA_ARG_N_PARALLEL": "--parallel",
    "LLAMA_ARG_N_PREDICT": "--n-predict",
    "LLAMA_ARG_THINK_BUDGET": "--reasoning-budget",
    "LLAMA_ARG_DRAFT_MAX": "--draft-max",
    "LLAMA_ARG_SPEC_DRAFT_N_MAX": "--spec-draft-n-max",
    "LLAMA_ARG_MODEL_DRAFT": "--model-draft",  # the next one's older name
    "LLAMA_ARG_SPEC_DRAFT_MODEL": "--spec-draft-model",
    "LLAMA_ARG_SPEC_DRAFT_HF_REPO": "--spec-draft-hf",
    "LLAMA_ARG_SPEC_TYPE": "--spec-type",
    "LLAMA_ARG_TEMPERATURE": "--temp",
    "LLAMA_ARG_TOP_K": "--top-k",
    "LLAMA_ARG_TOP_P": "--top-p",
    "LLAMA_ARG_MIN_P": "--min-p",
    "LLAMA_ARG_REPEAT_PENALTY": "--repeat-penalty",
    "LLAMA_ARG_PRESENCE_PENALTY": "--presence-penalty",
    "LLAMA_ARG_FREQUENCY_PENALTY": "--frequency-penalty",
    "LLAMA_ARG_MODELS_DIR": "--models-dir",
    "LLAMA_ARG_MODELS_MAX": "--models-max",
    "LLAMA_ARG_HOST": "--host",
    "LLAMA_ARG_PORT": "--port",
    "LLAMA_ARG_CORS_ORIGINS": "--cors-origins",
    "LLAMA_ARG_UI": "--ui",
    "LLAMA_ARG_NO_UI": "--no-ui",
    "LLAMA_ARG_ENDPOINT_SLOTS": "--slots",
    "LLAMA_ARG_NO_ENDPOINT_SLOTS": "--no-slots",
}
# llama-server does not read the second name, but whoever sets it means to close the server.
KEYS = ("LLAMA_API_KEY", "LLAMA_ARG_API_KEY")
KEY_FILE = "LLAMA_ARG_API_KEY_FILE"
TLS = ("LLAMA_ARG_SSL_KEY_FILE", "LLAMA_ARG_SSL_CERT_FILE")
SWITCHES = {*llama_cpp_flags.ROLES, *llama_cpp_flags.TOGGLES, "--offline", "--mmproj-offload"}

log = logging.getLogger(__name__)


class Environment:
    """The variables that are set, and what becomes of each."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self.defaults: Values = {}  # the layer of settings under the config file
        self._variables = {
            name: value
            for name, value in sorted(environ.items())
            if name.startswith("LLAMA_") and not name.startswith("LLAMA_SERVE_")
        }
        self._honoured: dict[str, Values] = {}  # what each variable sets
        self._refused: dict[str, str] = {}  # why each cannot be honoured
        self._replaced: dict[str, str] = {}  # what the KV cache holds in place of each one's type
        for name in filter(self._variables.__contains__, FLAGS):
            if self._variables[name] or _is_negation(name):
                self._read(name)
        for name in TLS:
            if self._variables.get(name):
                self._refused[name] = "this server has no TLS and speaks plain HTTP; use a proxy"

    def read_keys(self, has_other_keys: bool) -> tuple[str, ...]:
        """Return the keys that the variables give. Raises if a bad key file leaves no key."""
        keys: tuple[str, ...] = ()
        for name in filter(self._variables.__contains__, KEYS):
            rows = csv.reader(self._variables[name].splitlines())
            if found := tuple(key.strip() or key for row in rows for key in row if key):
                keys += found
                self._honoured[name] = {}
            else:
                self._refused[name] = "it holds no key"
        if path := self._variables.get(KEY_FILE):
            try:
                keys += read_key_file(path)
                self._honoured[KEY_FILE] = {}
            except FatalError as error:
                if not (keys or has_other_keys):
                    raise FatalError(f"bad {KEY_FILE}: {error}") from None
                self._refused[KEY_FILE] = str(error)
        return keys

    def report(self, settings: Settings) -> None:
        """Log the name of every variable, with what became of it in the final `settings`."""
        used = [name for name, values in self._honoured.items() if _has(settings, values)]
        overridden = [name for name in self._honoured if name not in used]
        ignored = [name for name in self._variables if name not in self._honoured | self._refused]
        for message, names in (
            ("using llama-server's variables: %s", used),
            ("ignoring variables that other settings override: %s", overridden),
            ("ignoring llama-server variables with no effect here: %s", ignored),
        ):
            if names:
                log.info(message, " ".join(names))
        for name in filter(used.__contains__, self._replaced):
            log.warning("the KV cache holds %s, in place of %s's type", self._replaced[name], name)
        for name, reason in self._refused.items():
            log.warning("WARNING: ignoring %s: %s", name, reason)

    def _read(self, name: str) -> None:
        try:
            words, ignored, cache = llama_cpp_flags.translate(self._as_arguments(name))
            pairs = (word.removeprefix("--").split("=", 1) for word in words)
            values: Values = {flag.replace("-", "_"): value for flag, value in pairs}
            if text := values.get("chat_template_kwargs"):
                values["chat_template_kwargs"] = json.loads(text)
            values = read_layer(values, "--", None)
        except (ValueError, RecursionError):
            self._refused[name] = "it is not valid JSON"
        except FatalError as error:
            self._refused[name] = str(error)
        else:
            if not ignored:
                self._honoured[name] = values
                self.defaults = overlay(self.defaults, values)
            if cache and FLAGS[name] in dict(cache.replaced):
                self._replaced[name] = cache.description

    def _as_arguments(self, name: str) -> list[str]:
        flag, value = FLAGS[name], self._variables[name]
        if _is_negation(name):
            return [flag]
        if flag in SWITCHES and value not in TRUE + FALSE:
            raise FatalError(f"it must be one of {', '.join(TRUE + FALSE)}")
        if flag in llama_cpp_flags.ROLES:
            return [flag] if value in TRUE else []
        if name in CACHE_TYPES:  # The two choose one type together.
            given = {own: self._variables.get(each) for each, own in CACHE_TYPES.items()}
            return [f"{own}={type}" for own, type in given.items() if type]
        if flag == "--offline":
            return [f"{flag}={value in TRUE}"]
        if flag == "--host" and ("," in value or value.endswith(".sock")):
            raise FatalError("this server listens on one address, and on no Unix socket")
        if flag == "--models-dir" and not os.access(value, os.R_OK | os.X_OK):
            raise FatalError("it names no folder that can be read")
        if flag == "--hf-file" and (repo := self._variables.get("LLAMA_ARG_HF_REPO")):
            self._honoured["LLAMA_ARG_HF_REPO"] = {}  # The two name one model together.
            return [f"--hf-repo={repo}", f"{flag}={value}"]
        return [f"{flag}={value}"]


def _is_negation(name: str) -> bool:
    """Whether the variable turns something off by being set, whatever its value."""
    return name.startswith("LLAMA_ARG_NO_")


def _has(settings: Settings, values: Values) -> bool:
    """Whether these values came through. A template's variables merge, so they always do."""
    own = make_settings(values)
    names = values.keys() - {"chat_template_kwargs"}
    return all(getattr(settings, name) == getattr(own, name) for name in names)
