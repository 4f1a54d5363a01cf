"""Every flag, with its type, range, default and help text."""

import json
import re
import typing
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from llama_serve.config.limits import MAX_NAMES, Name
from llama_serve.config.lora_flags import split_scale
from llama_serve.errors import FatalError

MAX_DRAFT_TOKENS = 256
UNNAMED = "default"  # the name of a model whose settings give none
# The chat template's variables that the server sets, and that chat_template_kwargs may not.
SERVERS_VARIABLES = frozenset({"messages", "tools", "add_generation_prompt"})
# llama-server's spellings of a switch's value.
TRUE, FALSE = ("on", "enabled", "true", "1"), ("off", "disabled", "false", "0")
_REASONING = dict.fromkeys(TRUE, "on") | dict.fromkeys(FALSE, "off") | {"-1": "auto"}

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
Window = Annotated[int, Meta(ge=-1, lt=2**31)]  # in tokens; -1 takes them all
DryNumber = Annotated[float, Meta(ge=0, le=1e3)]
TopNSigma = Annotated[float, Meta(ge=-1, le=1e3)]

_RopeFactor = Annotated[float, Meta(ge=1e-4, le=1e4)]


def _help(text: str) -> Meta:
    return Meta(description=text)


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    """One field for each flag. None means that the model or the machine decides the value."""

    config: Annotated[
        Text | None,
        _help("A TOML or JSON file of settings and of several models. Flags override the file."),
    ] = None
    model: Annotated[
        Text | None,
        _help(
            "The model to serve: a folder, a .gguf file, a name under checkpoints/, or a Hugging "
            "Face id, with :QUANT to choose a GGUF file. A PEFT adapter brings its base model. "
            "Default: the only model in checkpoints/, else HuggingFaceTB/SmolLM2-360M-Instruct."
        ),
    ] = None
    ckpt_dir: Annotated[Text | None, _help("The name that Meta's examples use for --model.")] = None
    tokenizer_path: Annotated[
        Text | None,
        _help(
            "A tokenizer.json, a tokenizer.model or Qwen4's tiktoken file, or a folder that holds "
            "one. Default: the model's own tokenizer."
        ),
    ] = None
    alias: Annotated[
        Text | None,
        _help("The model's name, as clients see it. Default: the folder's name, or the id."),
    ] = None
    aliases: Annotated[
        tuple[Text, ...],
        _help("More names for the model, separated by commas; * and ? are wildcards."),
    ] = ()
    role: Annotated[
        Role | None,
        _help(
            "Which requests the model answers: chat, infill, embedding or rerank. Default: from "
            "the model's files; chat for a model that generates text."
        ),
    ] = None
    pooling: Annotated[
        Literal["mean", "cls", "last"] | None,
        _help(
            "How an embedding model in a GGUF file that states no pooling makes one vector of its "
            "tokens': mean, cls or last. Default: last for a causal model, else mean."
        ),
    ] = None
    chat_template: Annotated[
        Text | None,
        _help(
            "The chat template: a file, a built-in template's name, or Jinja text. Default: the "
            "model's own template."
        ),
    ] = None
    chat_template_file: Annotated[Text | None, _help("A file that holds the chat template.")] = None
    chat_template_kwargs: Annotated[
        dict[str, Any],
        _help(
            'A JSON object of variables for the chat template, such as {"enable_thinking": false}. '
            "A request's own variables override these."
        ),
    ] = {}
    reasoning: Annotated[
        Literal["on", "off", "auto"],
        _help(
            "Whether the model reasons in chats that do not say: on or off, which set the template "
            "variable enable_thinking. auto leaves that to the template."
        ),
    ] = "auto"
    lora: Annotated[
        tuple[Text, ...],
        _help(
            "LoRA adapters to apply, separated by commas. Each is a PEFT folder, a .gguf file or a "
            "Hugging Face id."
        ),
    ] = ()
    lora_scaled: Annotated[
        tuple[Text, ...], _help("More adapters, each with a factor on its effect: ADAPTER:SCALE.")
    ] = ()
    mmproj: Annotated[
        Text | None,
        _help(
            "The GGUF file of a model's vision tower. Default: the tower in the model's folder, or "
            "the mmproj file that is published with its GGUF file."
        ),
    ] = None
    no_mmproj: Annotated[bool, _help("Load no vision tower, and serve text alone.")] = False
    mmproj_device: Annotated[
        Annotated[str, Meta(pattern=r"^(auto|cpu|cuda(:\d+)?)$")],
        _help("Where the vision tower runs: cpu or cuda:N. auto takes the device of rank 0."),
    ] = "auto"
    image_max_tokens: Annotated[
        Annotated[int, Meta(ge=1, le=65_536)] | None,
        _help(
            "The most tokens for one image, which is scaled down to fit. Gemma 3 always takes 256, "
            "and the least limit is 70 for Gemma 4 and one crop for SmolVLM. Default: the model's "
            "own, up to 4096."
        ),
    ] = None
    offline: Annotated[
        bool, _help("Take Hugging Face's models from the local cache, and download nothing.")
    ] = False
    hf_token: Annotated[
        # An HTTP client's error would quote a token that cannot be sent as a header.
        Annotated[str, Meta(pattern=r"^[!-~]*\Z")] | None,
        _help(
            "The Hugging Face access token, for gated and private models. Default: HF_TOKEN, else "
            "the saved login."
        ),
    ] = None

    load: Annotated[
        Literal["at_start", "on_demand"],
        _help(
            "When the model loads: at_start, or on_demand, when a request needs it. A model on "
            "demand is unloaded when it is idle, or when another needs the room."
        ),
    ] = "at_start"
    idle_timeout: Annotated[
        Annotated[float, Meta(ge=-1, le=1e9)],
        _help("Seconds without a request after which a model on demand is unloaded; -1 keeps it."),
    ] = 300
    models_dir: Annotated[
        Text | None,
        _help("A folder of more models, which load on demand: GGUF files, and models' folders."),
    ] = None
    models_max: Annotated[
        Annotated[int, Meta(ge=0, lt=2**31)],
        _help("The most models on demand that may be loaded at once; 0 leaves it to the memory."),
    ] = 4

    rope_scaling: Annotated[
        Literal["none", "linear", "yarn"] | None,
        _help(
            "How RoPE is stretched over a longer context: none, linear or yarn. Default: the "
            "model's own, else linear."
        ),
    ] = None
    rope_scale: Annotated[
        _RopeFactor | None,
        _help("The factor by which RoPE and the context are stretched. Default: the model's own."),
    ] = None
    rope_freq_scale: Annotated[
        _RopeFactor | None, _help("The inverse of --rope_scale: 0.25 stretches by 4.")
    ] = None
    rope_freq_base: Annotated[
        Annotated[float, Meta(gt=1, le=1e15)] | None,
        _help("The base of RoPE's frequencies, rope_theta. Default: the model's own."),
    ] = None
    yarn_orig_ctx: Annotated[
        Count | None,
        _help("The context length that YaRN stretches, in tokens. Default: the model's own."),
    ] = None
    yarn_ext_factor: Annotated[
        Fraction | None,
        _help(
            "How fully YaRN spares the high frequencies, from 0, which is linear scaling, to 1. "
            "Default: 1 under yarn, else 0."
        ),
    ] = None
    yarn_attn_factor: Annotated[
        Annotated[float, Meta(gt=0, le=10)] | None,
        _help("A factor on rotated queries and keys, on top of YaRN's own. Default: 1."),
    ] = None
    yarn_beta_fast: Annotated[
        _RopeFactor | None,
        _help(
            "YaRN spares the frequencies that turn more often than this in the original context. "
            "Default: the model's own, else 32."
        ),
    ] = None
    yarn_beta_slow: Annotated[
        _RopeFactor | None,
        _help(
            "YaRN fully stretches the frequencies that turn less often than this in the original "
            "context. Default: the model's own, else 1."
        ),
    ] = None

    ranks: Annotated[
        Count | None,
        _help(
            "The number of processes to split the model over, with tensor parallelism. Under "
            "torchrun, torchrun sets it. Default: one for each visible GPU, else 1."
        ),
    ] = None
    tensor_parallel_size: Annotated[
        Count | None,
        _help("As in vLLM, the ranks of each pipeline stage. --ranks is this times --pipeline."),
    ] = None
    pipeline: Annotated[
        Count,
        _help("The number of pipeline stages to divide the ranks into. Each runs some layers."),
    ] = 1
    tensor_split: Annotated[
        str | None,
        _help(
            "Each rank's share of the model, such as 3,3,1. A rank with a share of 0 is left out. "
            "Default: by the GPUs' free memory; equal on a CPU."
        ),
    ] = None
    device: Annotated[
        Annotated[str, Meta(pattern=r"^(auto|cpu|cuda(:\d+)?)$")],
        _help(
            "Where the model runs: cpu or cuda; also cuda:N for a model that runs through "
            "transformers. auto takes a GPU if there is one."
        ),
    ] = "auto"
    backend: Annotated[
        Literal["auto", "cpu", "cuda", "reference"],
        _help(
            "Which kernels to use: cuda (Triton), cpu (C++) or reference (plain torch). auto takes "
            "the fastest back end that passes its self-test at start-up."
        ),
    ] = "auto"
    dtype: Annotated[
        Literal["auto", "bfloat16", "float16", "float32"],
        _help(
            "The precision of the weights and the KV cache: bfloat16, float16 or float32. auto "
            "takes the checkpoint's."
        ),
    ] = "auto"
    quantize: Annotated[
        Literal["int8", "int4"] | None,
        _help("Quantize the weights to int8 or int4 while loading, unless they are quantized."),
    ] = None
    cpu_moe: Annotated[
        bool, _help("Keep all experts' weights in host memory, for a model larger than the GPUs.")
    ] = False
    n_cpu_moe: Annotated[
        Annotated[int, Meta(ge=0, lt=2**31)],
        _help("Keep the experts of the first N layers in host memory."),
    ] = 0
    threads: Annotated[
        Annotated[int, Meta(ge=1, le=1024)] | None,
        _help("CPU threads per rank. Default: the physical cores, divided among the ranks."),
    ] = None
    eager: Annotated[bool, _help("Run without CUDA graphs.")] = False
    draft_tokens: Annotated[
        Annotated[int, Meta(ge=0, le=MAX_DRAFT_TOKENS)],
        _help(
            f"The most draft tokens per request and step, up to {MAX_DRAFT_TOKENS}, for "
            "speculative decoding. 0 turns speculation off."
        ),
    ] = 47
    draft_model: Annotated[
        Text | None,
        _help(
            "A small model with the same vocabulary, which drafts tokens for speculative decoding. "
            "It is named as in --model."
        ),
    ] = None
    model_draft: Annotated[
        Text | None,
        _help("As --draft_model, but a model that cannot be used is dropped with a warning."),
    ] = None
    no_mtp: Annotated[
        bool,
        _help("Do not load the model's head for multi-token prediction (MTP), nor draft with it."),
    ] = False

    max_seq_len: Annotated[
        Annotated[int, Meta(ge=2, lt=2**31)] | None,
        _help(
            "The context length of one request, in tokens of prompt and reply. Default: what the "
            "model and the memory allow."
        ),
    ] = None
    max_batch_size: Annotated[
        Annotated[int, Meta(ge=1, le=1024)] | None,
        _help(
            "The most requests that run at once; more are queued. Default: 64, or fewer if memory "
            "is short."
        ),
    ] = None
    kv_cache_tokens: Annotated[
        Count | None,
        _help(
            "The size of the KV cache that all requests share, in tokens. Default: what "
            "--memory_fraction allows."
        ),
    ] = None
    kv_dtype: Annotated[
        Literal["auto", "int8"],
        _help("The KV cache's type. int8 holds nearly twice the tokens; auto is as --dtype."),
    ] = "auto"
    state_cache_mib: Annotated[
        Count | None,
        _help(
            "For a model with recurrent layers, each rank's memory for the requests' states and "
            "for snapshots of them, in MiB. Default: up to a third of the cache's memory, or what "
            "the KV cache leaves."
        ),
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
        _help("The temperature for requests that set none. Default: the model's own, else 0.2."),
    ] = None
    top_p: Annotated[
        Fraction | None,
        _help("The top-p for requests that set none. Default: the model's own, else 0.95."),
    ] = None
    top_k: Annotated[
        TopK | None,
        _help("The top-k for requests that set none. Default: the model's own, else the route's."),
    ] = None
    min_p: Annotated[
        Fraction | None,
        _help("The min-p for requests that set none. Default: the model's own, else the route's."),
    ] = None
    repeat_penalty: Annotated[
        RepeatPenalty | None,
        _help(
            "The repetition penalty for requests that set none. Default: the model's own, else "
            "the route's."
        ),
    ] = None
    repeat_last_n: Annotated[
        Window | None,
        _help(
            "How many tokens back the repetition penalty looks, for requests that do not say; 0 "
            "turns it off, and -1 takes all. Default: the route's."
        ),
    ] = None
    presence_penalty: Annotated[
        Penalty | None, _help("The presence penalty for requests that set none.")
    ] = None
    frequency_penalty: Annotated[
        Penalty | None, _help("The frequency penalty for requests that set none.")
    ] = None
    typical_p: Annotated[
        Fraction | None,
        _help("The p of locally typical sampling, for requests that set none. Default: 1, or off."),
    ] = None
    top_n_sigma: Annotated[
        TopNSigma | None,
        _help(
            "For requests that do not say, keep the tokens whose logit is within this many "
            "standard deviations of the best. Default: -1, or off."
        ),
    ] = None
    xtc_probability: Annotated[
        Fraction | None,
        _help(
            "How often XTC removes the likeliest tokens, for requests that do not say. Default: 0, "
            "or never."
        ),
    ] = None
    xtc_threshold: Annotated[
        Fraction | None,
        _help("XTC removes all but the last of the tokens that are this likely. Default: 0.1."),
    ] = None
    dry_multiplier: Annotated[
        DryNumber | None,
        _help(
            "DRY's penalty on a token that extends a repetition, for requests that set none. "
            "Default: 0, or off."
        ),
    ] = None
    dry_base: Annotated[
        Annotated[float, Meta(ge=1, le=1e3)] | None,
        _help("DRY's penalty grows by this factor with each repeated token. Default: 1.75."),
    ] = None
    dry_allowed_length: Annotated[
        Window | None,
        _help("The longest repetition that DRY leaves alone, in tokens. Default: 2."),
    ] = None
    dry_penalty_last_n: Annotated[
        Window | None,
        _help("How many tokens back DRY looks; 0 turns it off, and -1 takes all. Default: 64."),
    ] = None
    dry_sequence_breakers: Annotated[
        Annotated[tuple[Annotated[Name, Meta(min_length=1)], ...], Meta(max_length=MAX_NAMES)]
        | None,
        _help(
            "A JSON list of the strings that end a repetition for DRY. Default: a newline, a "
            "colon, a double quote and an asterisk."
        ),
    ] = None
    seed: Annotated[
        Annotated[int, Meta(ge=0, le=2**63 - 1)] | None,
        _help("The sampling seed for requests that set none. Default: a random seed for each."),
    ] = None

    host: Annotated[Text, _help("The address to listen on.")] = "127.0.0.1"
    port: Annotated[
        int, Meta(ge=0, le=65_535), _help("The port to listen on; 0 takes a free port.")
    ] = 8080
    api_key: Annotated[
        tuple[Text, ...],
        _help("The API keys that clients may use, separated by commas. Default: no key is needed."),
    ] = ()
    api_key_file: Annotated[
        Text | None,
        _help("A file of more API keys, one per line. A line that starts with # is a comment."),
    ] = None
    admin_key: Annotated[
        tuple[Text, ...],
        _help(
            "The keys that may manage the server, separated by commas. Without one, management is "
            "open only on a server that needs no key and listens on loopback alone."
        ),
    ] = ()
    metrics_key: Annotated[
        tuple[Text, ...],
        _help("Keys that may read the metrics and nothing else, separated by commas."),
    ] = ()
    cors_origins: Annotated[
        tuple[Text, ...],
        _help("Origins whose web pages may call the server, separated by commas; * is a wildcard."),
    ] = ()
    allowed_hosts: Annotated[
        tuple[Text, ...],
        _help(
            "More host names by which clients may reach the server, separated by commas; * is a "
            "wildcard."
        ),
    ] = ()
    image_hosts: Annotated[
        tuple[Text, ...],
        _help(
            "The hosts from which the server may fetch the images that requests name by URL, "
            "separated by commas, as host or host:port; * is a wildcard. Default: none."
        ),
    ] = ()
    ui: Annotated[
        bool, _help("Serve the web page, as --webui does. --no-ui or --no-webui turns it off.")
    ] = True
    slots: Annotated[bool, _help("Serve GET /slots. --no-slots turns it off.")] = True

    max_gen_len: Annotated[
        Count | None,
        _help("The most tokens in any reply. Default: as many as the context has room for."),
    ] = None
    reasoning_budget: Annotated[
        Annotated[int, Meta(ge=-1, lt=2**31)],
        _help(
            "The most tokens that a chat's reply may spend on reasoning, which is then closed; "
            "-1 sets no limit."
        ),
    ] = -1
    max_queue: Annotated[
        Annotated[int, Meta(ge=0, le=8192)] | None,
        _help(
            "The most requests that may wait, beyond those that are running; more get 503. "
            "Default: as many as make 512 in all."
        ),
    ] = None
    read_timeout: Annotated[
        Seconds,
        _help("Seconds that a client may take to send its request, or may leave a reply unread."),
    ] = 60
    request_timeout: Annotated[
        Seconds | None,
        _help("Seconds from its arrival after which a request gets 408. Default: no limit."),
    ] = None

    database: Annotated[
        Text | None,
        _help(
            "The database that turns on personal keys, quotas and usage records: a file, "
            "sqlite:///FILE or postgresql://USER:PASSWORD@HOST/NAME."
        ),
    ] = None
    log_dialogs: Annotated[bool, _help("Keep prompts and replies in the database.")] = False
    share_cache: Annotated[
        bool, _help("Share the prefix cache between API keys, which otherwise each have their own.")
    ] = False

    upstreams: Annotated[
        tuple[Url, ...],
        _help(
            "URLs of servers to forward the model's requests to, separated by commas. --model is "
            "then the model's name on those servers."
        ),
    ] = ()
    upstream_api_key: Annotated[Text | None, _help("The API key for the --upstreams.")] = None
    upstream_timeout: Annotated[
        Seconds,
        _help(
            "Seconds without progress from an upstream server before a request gets 504. Pings are "
            "not progress."
        ),
    ] = 300
    register: Annotated[
        Url | None, _help("The URL of a gateway to offer this server's models to.")
    ] = None
    registration_secret: Annotated[
        Text | None, _help("The secret shared by a gateway and the servers that --register there.")
    ] = None
    advertise_url: Annotated[
        Url | None,
        _help(
            "The URL at which the gateway reaches this server. Default: the address that this "
            "server registers from."
        ),
    ] = None

    quiet: Annotated[bool, _help("Do not log a line for each request.")] = False
    log_format: Annotated[
        Literal["text", "json"], _help("The log's lines: text, or json for one object to a line.")
    ] = "text"
    shutdown_timeout: Annotated[
        Annotated[float, Meta(ge=0, le=86_400)],
        _help("Seconds that running requests get to finish after SIGTERM or Ctrl-C."),
    ] = 5
    max_restarts: Annotated[
        Annotated[int, Meta(ge=0, lt=2**31)],
        _help("How many times to restart the ranks after one has died. Default: never."),
    ] = 0
    collective_timeout: Annotated[
        Seconds, _help("Seconds that a rank waits for the other ranks before the server fails.")
    ] = 60
    startup_timeout: Annotated[
        Seconds,
        _help(
            "Seconds for the ranks to connect, and again to warm up. Each compiled kernel restarts "
            "the count, and loading weights has no limit."
        ),
    ] = 120

    # Not a flag. The settings of each enabled [models.NAME] table of the config file, with NAME as
    # the alias. If the file's top level or the flags name a model too, that model comes first.
    tables: tuple["Settings", ...] = ()
    # Not a flag. Whether only llama-server's variables give the ROPE_FLAGS. A model that cannot
    # take them then starts all the same.
    rope_is_optional: bool = False
    # Not a flag. Likewise for `mmproj`.
    mmproj_is_optional: bool = False
    # Not a flag. Whether a reload has added this model, or changed how it loads.
    is_from_reload: bool = False
    # Not a flag. The command line, which a reload reads again.
    arguments: tuple[bytes, ...] | None = None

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
        """Each model's own settings, in order. A gateway may have none, as may --models_dir."""
        has_default = not (self.takes_members or self.models_dir)
        return self.tables or ((self,) if self.names_a_model or has_default else ())

    @property
    def local_models(self) -> tuple["Settings", ...]:
        return tuple(model for model in self.models if not model.upstreams)

    @property
    def loads_with_ranks(self) -> bool:
        """Whether this model loads before serving begins, so that its failure ends the server.

        After a restart, one that a reload has brought is loaded while serving, as it was before.
        """
        return self.load == "at_start" and not self.is_from_reload

    @property
    def start_models(self) -> tuple["Settings", ...]:
        return tuple(model for model in self.local_models if model.loads_with_ranks)

    @property
    def has_later_models(self) -> bool:
        return bool(self.models_dir) or len(self.start_models) < len(self.local_models)


FLAGS = Settings.__struct_fields__[: Settings.__struct_fields__.index("tables")]
ROPE_FLAGS = tuple(name for name in FLAGS if name.startswith(("rope_", "yarn_")))
KEYS = ("api_key", "admin_key", "metrics_key")
SECRETS = (*KEYS, "database", "hf_token", "registration_secret", "upstream_api_key")
TOPICS = {  # the headings of --help, by the first flag under each
    "config": "The model",
    "load": "Loading and unloading",
    "rope_scaling": "RoPE",
    "ranks": "Hardware and speed",
    "max_seq_len": "Memory",
    "temperature": "Sampling",
    "host": "Network",
    "max_gen_len": "Limits on requests",
    "database": "Accounts",
    "upstreams": "Gateway",
    "quiet": "Operation",
}
LISTS = ("aliases", "allowed_hosts", *KEYS, "cors_origins", "upstreams")
LORA_FLAGS = ("lora", "lora_scaled")
JSON_FLAGS = ("chat_template_kwargs", "dry_sequence_breakers")
SYNONYMS = (
    ("model", "ckpt_dir"),
    ("chat_template", "chat_template_file"),
    ("rope_scale", "rope_freq_scale"),
    ("ranks", "tensor_parallel_size"),
)


def make_settings(values: Mapping[str, object], prefix: str = "--") -> Settings:
    """Convert and check values, which may be strings. An error names `prefix` + the bad key."""
    if word := _REASONING.get(str(values.get("reasoning")).lower()):
        values = {**values, "reasoning": word}
    try:
        settings = msgspec.convert(values, Settings, strict=False)
    except msgspec.ValidationError as error:
        problem, name = re.split(r" - at `\$\.(\w+)", str(error))[:2]
        raise FatalError(f"bad {prefix}{name}: {problem}. {describe_flags()[name]}") from None
    for item in settings.lora_scaled:
        split_scale(item, f"{prefix}lora_scaled")
    for one, other in SYNONYMS:
        if values.get(one) and values.get(other):
            raise FatalError(f"{prefix}{one} and {prefix}{other} mean the same; give one of them")
    try:
        json.dumps(settings.chat_template_kwargs)
    except TypeError:
        raise FatalError(f"bad {prefix}chat_template_kwargs: put a date in quotes") from None
    if taken := SERVERS_VARIABLES.intersection(settings.chat_template_kwargs):
        raise FatalError(f"bad {prefix}chat_template_kwargs: {min(taken)} is set by the server")
    return _with_implied(settings)


def _with_implied(settings: Settings) -> Settings:
    """Set the fields that the server reads from the flags that are shorthand for them."""
    variables, stage_size = settings.chat_template_kwargs, settings.tensor_parallel_size
    if settings.reasoning != "auto":
        variables = variables | {"enable_thinking": settings.reasoning == "on"}
    ranks = stage_size * settings.pipeline if stage_size else settings.ranks
    return msgspec.structs.replace(settings, chat_template_kwargs=variables, ranks=ranks)


def describe_flags() -> dict[str, str]:
    """Each flag's help text, by name."""
    hints = typing.get_type_hints(Settings, include_extras=True)
    return {name: hints[name].__metadata__[-1].description for name in FLAGS}
