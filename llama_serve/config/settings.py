"""Every flag, with its type, range, default and help text."""

import json
import re
import typing
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from llama_serve.errors import FatalError

MAX_DRAFT_TOKENS = 256
SERVERS_VARIABLES = frozenset({"messages", "tools", "add_generation_prompt"})  # of a chat template

Count = Annotated[int, Meta(ge=1, lt=2**31)]
Seconds = Annotated[float, Meta(gt=0, le=86_400)]
Text = Annotated[str, Meta(min_length=1)]
Url = Annotated[str, Meta(pattern=r"^https?://[^/\s]+")]
Role = Literal["chat", "infill", "embedding", "rerank"]  # the requests that a model answers

# These ranges hold for a request and for a model's generation_config.json too.
Fraction = Annotated[float, Meta(ge=0, le=1)]
Temperature = Annotated[float, Meta(ge=0, le=1e6)]
TopK = Annotated[int, Meta(ge=-1, lt=2**31)]
RepeatPenalty = Annotated[float, Meta(ge=1e-3, le=1e3)]
Penalty = Annotated[float, Meta(ge=-1e3, le=1e3)]


def _help(text: str) -> Meta:
    return Meta(description=text)


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    """None stands for a value that is chosen from the model or the machine."""

    config: Annotated[
        Text | None, _help("A TOML or JSON file of flags and of several models. A flag wins.")
    ] = None
    model: Annotated[
        Text | None,
        _help(
            "A folder, a .gguf file, a name under checkpoints/, or a Hugging Face id, with :QUANT "
            "for a GGUF file. Default: the one model in checkpoints/, else "
            "HuggingFaceTB/SmolLM2-360M-Instruct."
        ),
    ] = None
    ckpt_dir: Annotated[Text | None, _help("--model, in the words of Meta's examples.")] = None
    tokenizer_path: Annotated[
        Text | None, _help("A tokenizer.model or tokenizer.json. Default: the model's own.")
    ] = None
    alias: Annotated[Text | None, _help("The model's name, as clients see it.")] = None
    aliases: Annotated[
        tuple[Text, ...], _help("More names for the model, separated by commas; * is a wildcard.")
    ] = ()
    role: Annotated[
        Role | None, _help("chat, infill, embedding or rerank. Default: from the model's files.")
    ] = None
    chat_template: Annotated[
        Text | None, _help("A file, a built-in name or Jinja text, in place of the model's own.")
    ] = None
    chat_template_file: Annotated[Text | None, _help("The same, always a file.")] = None
    chat_template_kwargs: Annotated[
        dict[str, Any], _help("A JSON object of variables for the template. A request's own win.")
    ] = {}

    ranks: Annotated[
        Count | None, _help("Processes to split the model over. Default: every GPU, else 1.")
    ] = None
    pipeline: Annotated[
        Count, _help("Stages to divide the ranks into. Each runs a range of the layers.")
    ] = 1
    device: Annotated[
        Annotated[str, Meta(pattern=r"^(auto|cpu|cuda(:\d+)?)$")],
        _help("cpu or cuda; cuda:N for a model in a side process. auto: a GPU if there is one."),
    ] = "auto"
    backend: Annotated[
        Literal["auto", "cpu", "cuda", "reference"],
        _help("cuda, cpu or reference. auto: the fastest one that passes its start-up check."),
    ] = "auto"
    dtype: Annotated[
        Literal["auto", "bfloat16", "float16", "float32"],
        _help("bfloat16, float16 or float32, for weights and KV cache. auto: the checkpoint's."),
    ] = "auto"
    quantize: Annotated[
        Literal["int8", "int4"] | None,
        _help("int8 or int4: quantize the weights while loading, unless they are so already."),
    ] = None
    threads: Annotated[
        Annotated[int, Meta(ge=1, le=1024)] | None,
        _help("CPU threads per rank. Default: the cores, divided among the ranks."),
    ] = None
    eager: Annotated[bool, _help("Run without CUDA graphs.")] = False
    draft_tokens: Annotated[
        Annotated[int, Meta(ge=0, le=MAX_DRAFT_TOKENS)],
        _help("The most tokens that a step may guess from a request's own text; 0 for none."),
    ] = 47

    max_seq_len: Annotated[
        Annotated[int, Meta(ge=2, lt=2**31)] | None,
        _help("The context of one request. Default: what the model and memory allow."),
    ] = None
    max_batch_size: Annotated[
        Annotated[int, Meta(ge=1, le=1024)] | None,
        _help("Requests that run at once. Default: 64, or fewer if memory is short."),
    ] = None
    kv_cache_tokens: Annotated[
        Count | None,
        _help("The size of the KV cache that all requests share. Default: from free memory."),
    ] = None
    memory_fraction: Annotated[
        Annotated[float, Meta(gt=0, le=1)] | None,
        _help(
            "The share of a GPU's memory that a rank may fill; on a CPU, the KV cache's share of "
            "the free memory. Default: 0.9 on a GPU, 0.5 on a CPU."
        ),
    ] = None

    temperature: Annotated[
        Temperature | None,
        _help("For requests that omit it. Default: the model's own, else 0.2."),
    ] = None
    top_p: Annotated[
        Fraction | None,
        _help("For requests that omit it. Default: the model's own, else 0.95."),
    ] = None
    top_k: Annotated[TopK | None, _help("For requests that omit it.")] = None
    min_p: Annotated[Fraction | None, _help("For requests that omit it.")] = None
    repeat_penalty: Annotated[RepeatPenalty | None, _help("For requests that omit it.")] = None
    presence_penalty: Annotated[Penalty | None, _help("For requests that omit it.")] = None
    frequency_penalty: Annotated[Penalty | None, _help("For requests that omit it.")] = None
    seed: Annotated[
        Annotated[int, Meta(ge=0, le=2**63 - 1)] | None,
        _help("For requests that omit it. Default: a random one each time."),
    ] = None

    host: Annotated[Text, _help("The address to listen on.")] = "127.0.0.1"
    port: Annotated[int, Meta(ge=0, le=65_535), _help("The port; 0 takes a free one.")] = 8080
    api_key: Annotated[
        tuple[Text, ...], _help("Bearer keys, separated by commas. Default: none is needed.")
    ] = ()
    cors_origins: Annotated[
        tuple[Text, ...],
        _help("Origins whose web pages may call it, separated by commas; * is a wildcard."),
    ] = ()
    allowed_hosts: Annotated[
        tuple[Text, ...],
        _help(
            "More host names by which clients may reach it, separated by commas; * is a wildcard."
        ),
    ] = ()

    max_gen_len: Annotated[
        Count | None, _help("A cap on the tokens of any reply. Default: the context.")
    ] = None
    max_queue: Annotated[
        Annotated[int, Meta(ge=0, le=8192)] | None,
        _help("Requests that may wait beyond those running. Default: as many as make 512 in all."),
    ] = None
    read_timeout: Annotated[
        Seconds,
        _help("Seconds for a client to send its request, and that it may leave a reply unread."),
    ] = 60
    request_timeout: Annotated[
        Seconds | None,
        _help("Seconds after which a request gets 408. Default: no limit."),
    ] = None

    database: Annotated[
        Text | None,
        _help("sqlite:///FILE or postgresql://... Turns on personal keys, quotas and usage."),
    ] = None
    log_dialogs: Annotated[bool, _help("Keep prompts and replies in the database.")] = False
    share_cache: Annotated[bool, _help("Let one key's requests use another's cached prompts.")] = (
        False
    )

    upstreams: Annotated[
        tuple[Url, ...], _help("Servers to pass the model's requests to, separated by commas.")
    ] = ()
    upstream_api_key: Annotated[Text | None, _help("The bearer key for those servers.")] = None
    upstream_timeout: Annotated[
        Seconds, _help("Seconds of silence from an upstream server before a request gets 504.")
    ] = 300
    register: Annotated[Url | None, _help("A gateway to offer this server's models to.")] = None
    registration_secret: Annotated[
        Text | None, _help("Shared by a gateway and the servers that --register with it.")
    ] = None
    advertise_url: Annotated[
        Url | None,
        _help("Where the gateway reaches this server. Default: the address that it calls from."),
    ] = None

    quiet: Annotated[bool, _help("Log no line for each request.")] = False
    shutdown_timeout: Annotated[
        Annotated[float, Meta(ge=0, le=86_400)],
        _help("Seconds that running requests get to finish after SIGTERM."),
    ] = 5
    max_restarts: Annotated[
        Annotated[int, Meta(ge=0, lt=2**31)],
        _help("How many times to start the ranks again after one has died. Default: never."),
    ] = 0
    collective_timeout: Annotated[
        Seconds, _help("Seconds that a rank waits for the others before the server fails.")
    ] = 60
    startup_timeout: Annotated[
        Seconds, _help("Seconds for the ranks to meet, and to warm up. Loading has no limit.")
    ] = 120

    # No flag: one for each enabled [models.NAME] table, with NAME as its alias. A model that the
    # top level names beside them comes first.
    tables: tuple["Settings", ...] = ()

    @property
    def names_a_model(self) -> bool:
        return bool(self.model or self.ckpt_dir or self.upstreams)

    @property
    def needs_key(self) -> bool:
        return bool(self.api_key or self.database)

    @property
    def takes_members(self) -> bool:
        """Whether other servers may --register with this one."""
        return bool(self.registration_secret) and not self.register

    @property
    def models(self) -> tuple["Settings", ...]:
        """Each model's own settings, in order. A gateway that only waits for members has none."""
        return self.tables or ((self,) if self.names_a_model or not self.takes_members else ())

    @property
    def local_models(self) -> tuple["Settings", ...]:
        return tuple(model for model in self.models if not model.upstreams)


FLAGS = tuple(name for name in Settings.__struct_fields__ if name != "tables")
TOPICS = {  # of --help, by the flag that each begins with
    "config": "The model",
    "ranks": "Hardware and speed",
    "max_seq_len": "Memory",
    "temperature": "Sampling",
    "host": "Network",
    "max_gen_len": "Limits on requests",
    "database": "Accounts",
    "upstreams": "Gateway",
    "quiet": "Operation",
}
LISTS = ("aliases", "allowed_hosts", "api_key", "cors_origins", "upstreams")
SYNONYMS = (("model", "ckpt_dir"), ("chat_template", "chat_template_file"))


def make_settings(values: Mapping[str, object], prefix: str = "--") -> Settings:
    """Check values, which may still be strings, and name the one at fault behind `prefix`."""
    try:
        settings = msgspec.convert(values, Settings, strict=False)
    except msgspec.ValidationError as error:
        problem, name = re.split(r" - at `\$\.(\w+)", str(error))[:2]
        raise FatalError(f"bad {prefix}{name}: {problem}. {describe_flags()[name]}") from None
    for one, other in SYNONYMS:
        if values.get(one) and values.get(other):
            raise FatalError(f"{prefix}{one} and {prefix}{other} mean the same; give one of them")
    try:
        json.dumps(settings.chat_template_kwargs)
    except TypeError:
        raise FatalError(f"bad {prefix}chat_template_kwargs: put a date in quotes") from None
    if taken := SERVERS_VARIABLES.intersection(settings.chat_template_kwargs):
        raise FatalError(f"bad {prefix}chat_template_kwargs: {min(taken)} is set by the server")
    return settings


def describe_flags() -> dict[str, str]:
    """Each flag's help text, by name."""
    hints = typing.get_type_hints(Settings, include_extras=True)
    return {name: hints[name].__metadata__[-1].description for name in FLAGS}
