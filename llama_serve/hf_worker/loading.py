"""Loads a folder's model and tokenizer with transformers. None of the folder's code is run."""

import pickle
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers
from msgspec import Struct
from tokenizers import normalizers

from llama_serve.config.settings import Count, Settings
from llama_serve.encoding import read_text
from llama_serve.errors import FatalError, NoRoomError, first_line
from llama_serve.files.json import read_json
from llama_serve.files.model_kind import read_modules
from llama_serve.hf_worker.embed import EncoderSetup
from llama_serve.hf_worker.pooling import read_pooling
from llama_serve.host import usable_cores
from llama_serve.ipc.messages import Kind, Vocabulary

DEFAULT_CONTEXT = 2048  # for a model whose files name none
NO_LIMIT = 2**31  # A tokenizer without a limit reports a larger one.
_LOCAL: dict[str, Any] = {"trust_remote_code": False, "local_files_only": True}
_TEXT_FILES = ("*.json", "*.jinja", "vocab.txt", "merges.txt")


class _SentenceConfig(Struct):
    max_seq_length: Count | None = None
    do_lower_case: bool = False
    modality_config: dict[str, Any] = {}


class _Prompts(Struct):
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None


@contextmanager
def explained(folder: Path) -> Iterator[None]:
    try:
        yield
    except (FatalError, EOFError):
        raise
    except pickle.UnpicklingError:
        raise FatalError(f"{folder}: its weights are damaged, or hold pickled code") from None
    except torch.OutOfMemoryError as error:
        raise NoRoomError(f"transformers cannot load {folder}: {first_line(error)}") from None
    except Exception as error:  # Each architecture has failures of its own.
        raise FatalError(f"transformers cannot load {folder}: {first_line(error)}") from None


class ModelFolder:
    quantization = None

    def __init__(self, folder: Path, kind: Kind, settings: Settings) -> None:
        self.folder = folder
        self.kind = kind
        self._settings = settings
        self.is_encoder = kind in ("embedding", "rerank")
        self._device = claim_device(settings)
        self.modules = read_modules(folder) if self.is_encoder else []
        self.has_classifier = kind == "rerank" and not self.modules[1:]
        self._base = folder / self.modules[0].path if self.modules else folder
        # Early releases of sentence-transformers named this file after the architecture.
        found = sorted(self._base.glob("sentence_*_config.json")) if self.modules else []
        self._sentence = read_json(found[0], _SentenceConfig) if found else _SentenceConfig()
        if "message" in self._sentence.modality_config:
            raise FatalError(f"{folder} embeds through a chat template, which is not supported")

        family = read_json(self._base / "config.json", dict[str, Any]).get("model_type")
        if family not in transformers.CONFIG_MAPPING:
            raise FatalError(
                f"{folder}: transformers {transformers.__version__} does not know the architecture "
                f"{family!r}, and a model's own code is never run"
            )
        self.tokenizer = self._load_tokenizer()

    def _load_tokenizer(self) -> Any:
        place = Path(self._settings.tokenizer_path or self._base).expanduser()
        given = {}
        if place.is_file():  # It takes the place of the folder's file, under the folder's config.
            # After a restart it may be a copy that has no suffix (config/snapshot.py).
            is_json = place.suffix == ".json" or place.read_bytes().startswith(b"{")
            given = {"tokenizer_file" if is_json else "vocab_file": str(place)}
            place = self._base
        with _in_plain_utf8(place) as folder:
            tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **given, **_LOCAL)
        if not hasattr(tokenizer, "backend_tokenizer"):
            name = type(tokenizer).__name__
            raise FatalError(f"{place}: a {name} cannot be put in the form of a tokenizer.json")
        # Without its files, transformers makes a tokenizer that knows only the control tokens.
        if tokenizer.vocab_size <= len(tokenizer.all_special_ids) + 1:
            raise FatalError(f"no tokenizer.json at {place}; name one with --tokenizer_path")
        return tokenizer

    def vocabulary(self) -> Vocabulary:
        """Return the tokenizer as transformers has built it, which may differ from its files."""
        inner = self.tokenizer.backend_tokenizer
        if self._sentence.do_lower_case:
            own = [inner.normalizer] if inner.normalizer else []
            inner.normalizer = normalizers.Sequence([normalizers.Lowercase(), *own])
        saved = read_json(self.folder / "config_sentence_transformers.json", _Prompts, _Prompts())
        prompts = {name: text or "" for name, text in saved.prompts.items()}
        return Vocabulary(inner.to_str(), prompts, saved.default_prompt_name or "")

    def load_model(self) -> Any:
        with _in_plain_utf8(self._base) as folder:
            config = transformers.AutoConfig.from_pretrained(folder, **_LOCAL)
            model, report = self._auto_class(config).from_pretrained(
                folder,
                config=config,
                dtype=self._settings.dtype,
                weights_only=True,
                output_loading_info=True,
                ignore_mismatched_sizes=True,  # so that the report names them
                **_LOCAL,
            )
        # transformers would fill these with noise. Pooling does without BERT's pooler.
        missing = [n for n in report["missing_keys"] if self.has_classifier or "pooler" not in n]
        if wrong := missing or [name for name, *_ in report["mismatched_keys"]]:
            raise FatalError(
                f"{self.folder}: the tensor {min(wrong)} is missing or has another shape; is a "
                "weights file missing, or the config another model's?"
            )
        if self.kind == "embedding" and model.config.is_encoder_decoder:
            model = model.get_encoder()
        # Control tokens past the model's vocabulary are harmless: BART's <mask> is one.
        num_ordinary = self.tokenizer.vocab_size - len(self.tokenizer.all_special_ids)
        if num_ordinary > model.get_input_embeddings().num_embeddings:
            raise FatalError(f"{self.folder}: the tokenizer has more tokens than the model")
        if self._device.type == "cpu":
            _copy_out_of_files(model)
        return model.to(self._device).eval()

    def _auto_class(self, config: Any) -> Any:
        if self.kind == "causal":
            return transformers.AutoModelForCausalLM
        if self.kind == "seq2seq":
            return transformers.AutoModelForSeq2SeqLM
        if self.has_classifier:
            return transformers.AutoModelForSequenceClassification
        if type(config) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING:  # T5 without its decoder
            return transformers.AutoModelForTextEncoding
        return transformers.AutoModel

    def set_up_encoder(self, model: Any) -> EncoderSetup:
        tokenizer = self.tokenizer
        return EncoderSetup(
            None if self.has_classifier else read_pooling(self.folder, self.modules[1:], model),
            has_segments=self.kind == "rerank" and "token_type_ids" in tokenizer.model_input_names,
            pad_token_id=tokenizer.pad_token_id,
            sample=tokenizer("a a")["input_ids"],
        )

    def count_context(self, model: Any) -> tuple[int, int]:
        """Return the model's own context length, and the one to serve."""
        positions = getattr(model.config.get_text_config(), "max_position_embeddings", None) or -1
        table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
        if (padding := getattr(table, "padding_idx", None)) is not None:
            positions -= padding + 1  # RoBERTa's positions begin after that of its padding.
        ceiling = positions if positions > 0 else sys.maxsize
        stated = self._sentence.max_seq_length or self.tokenizer.model_max_length
        own = min(stated, ceiling) if self.is_encoder or positions <= 0 else ceiling
        own = own if own < NO_LIMIT else DEFAULT_CONTEXT
        # A longer context would change an encoder's vectors, and the flag may be a chat model's.
        return own, min(self._settings.max_seq_len or own, own if self.is_encoder else ceiling)


@contextmanager
def _in_plain_utf8(folder: Path) -> Iterator[Path]:
    """Yield the folder, or a stand-in if transformers could not read its text files' encoding."""
    recoded = {}
    for path in (path for pattern in _TEXT_FILES for path in folder.glob(pattern)):
        with suppress(OSError, ValueError):  # If transformers needs the file, it says so.
            if (data := read_text(path).encode()) != path.read_bytes():
                recoded[path] = data
    if not recoded:
        yield folder
        return
    with TemporaryDirectory() as stand_in:
        for path in folder.iterdir():
            if path in recoded:
                Path(stand_in, path.name).write_bytes(recoded[path])
            else:
                Path(stand_in, path.name).symlink_to(path.absolute())
        yield Path(stand_in)


def _copy_out_of_files(model: torch.nn.Module) -> None:
    """Give every tensor memory of its own, so that overwriting the model's files has no effect.

    transformers leaves the weights as views of memory-mapped files. Its `disable_mmap` option
    ignores .bin files, and holds a whole file twice. Copying one tensor at a time needs only
    the model's size, beside page cache that the kernel can reclaim.
    """
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data = tensor.data.clone()  # The Parameter stays, so tied weights stay tied.


def claim_device(settings: Settings) -> torch.device:
    """Return the device to run on, and set the number of threads."""
    torch.set_num_threads(settings.threads or usable_cores())
    num_gpus = torch.cuda.device_count()
    if settings.device == "auto":
        return torch.device("cuda:0" if num_gpus and settings.backend != "cpu" else "cpu")
    device = torch.device(settings.device)
    if device.type == "cuda" and (device.index or 0) >= num_gpus:
        raise FatalError(f"--device is {settings.device}, but torch sees {num_gpus} GPU(s)")
    return device
