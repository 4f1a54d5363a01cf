"""Lets a llama-server command line start this server.

A flag that would change the replies and that we lack, such as --control-vector, is in no table
here, so it is refused as unknown.
"""

import json
import re
from collections.abc import Sequence
from typing import NamedTuple

from llama_serve.config import cache_types
from llama_serve.config.lora_flags import NUMBER
from llama_serve.config.settings import FALSE, MAX_DRAFT_TOKENS, SECRETS
from llama_serve.config.vllm_rope import expand_rope_scaling
from llama_serve.errors import FatalError

RENAMED = {
    "model": "-m -hf -hfr --hf-repo",
    "alias": "-a",
    "mmproj": "-mm",
    "max_seq_len": "-c --ctx-size",
    "max_batch_size": "-np --parallel",
    "max_gen_len": "-n --predict --n-predict",
    "threads": "-t",
    "seed": "-s",
    "temperature": "--temp",
    "reasoning": "-rea",
    "hf_token": "-hft",
    "tensor_parallel_size": "-tp",
    "pipeline": "-pp --pipeline-parallel-size",
    "tensor_split": "-ts",
    "typical_p": "--typical",
    "top_n_sigma": "--top-nsigma",
}
OURS = {theirs: ours for ours, names in RENAMED.items() for theirs in names.split()}
HUB_FILE = ("-hff", "--hf-file")  # The file replaces QUANT in --model's repo:QUANT.
BREAKER = "--dry-sequence-breaker"  # It may be repeated, and adds to --dry_sequence_breakers.
ADAPTERS = ("--lora", "--lora-scaled")  # These may be repeated too.
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "'": "'", '"': '"', "\\": "\\"}
AUTOMATIC = ("max_seq_len", "max_batch_size", "max_gen_len", "threads")  # 0 or less: the default
# Each flag's setting, and whether the flag turns it on. The last flag for a setting wins.
TOGGLES = {
    "--ui": ("ui", True),
    "--webui": ("ui", True),
    "--no-ui": ("ui", False),
    "--no-webui": ("ui", False),
    "--slots": ("slots", True),
    "--no-slots": ("slots", False),
    "-cmoe": ("cpu_moe", True),
    "--cpu-moe": ("cpu_moe", True),
    "--no-mmproj": ("no_mmproj", True),
    "--no-mmproj-auto": ("no_mmproj", True),
    "--mmproj-auto": ("no_mmproj", False),
}
MMPROJ_DEVICE = ("-mmdev", "--mmproj-device")
MMPROJ_OFFLOAD = {"--mmproj-offload": True, "--no-mmproj-offload": False}
MMPROJ_URL = ("-mmu", "--mmproj-url")
# Ignored without a printable value, as they were in earlier releases.
DRAFT_FILE = ("-md", "--model-draft", "--spec-draft-model")
DRAFT_REPO = ("-hfd", "-hfrd", "--hf-repo-draft", "--spec-draft-hf")
TENSOR_SPLIT = ("-ts", "--tensor-split")  # The ranks judge its value, and may ignore it.
N_CPU_MOE = ("-ncmoe", "--n-cpu-moe")  # Ignored without a count, as they were in earlier releases.

# These steer llama.cpp's own placement, batching, caching, speculation and logs.
_IGNORED = """
    -ngl --gpu-layers --n-gpu-layers -sm --split-mode -mg --main-gpu -dev
    -ot --override-tensor -fit --fit -fitt --fit-target
    -fitc --fit-ctx --numa --mlock --mmap --no-mmap -lm --load-mode -nkvo --no-kv-offload -nr
    --no-repack --no-op-offload --prio --poll -tb --threads-batch --threads-http
    -fa --flash-attn -b --batch-size -ub --ubatch-size -cb --cont-batching -nocb --no-cont-batching
    --cache-reuse --cache-prompt -cram --cache-ram -kvu
    --kv-unified -no-kvu --no-kv-unified -dt --defrag-thold --swa-full -ctxcp --ctx-checkpoints
    --keep --context-shift --no-context-shift -sps --slot-prompt-similarity --warmup --no-warmup
    --gpu-layers-draft --spec-draft-ngl --draft-min --draft-n-min --spec-draft-n-min --draft-p-min
    --spec-draft-p-min --spec-ngram-mod-n-min --spec-ngram-mod-n-match --spec-default
    -ngld --n-gpu-layers-draft -devd --device-draft --spec-draft-device -td --threads-draft
    --spec-draft-threads -ctkd --cache-type-k-draft --spec-draft-type-k -ctvd --cache-type-v-draft
    --spec-draft-type-v --spec-ngram-size-n --spec-ngram-size-m --spec-ngram-min-hits
    -kvo --kv-offload --repack --op-offload --no-host -C --cpu-mask -Cr --cpu-range --cpu-strict
    --prio-batch --poll-batch -bs --backend-sampling --swa-checkpoints --slot-save-path
    --log-file --log-verbose --no-log-prefix --no-log-timestamps --jinja --no-jinja
    --props --metrics -to --timeout -v --verbose -lv --verbosity --log-verbosity
    --log-disable --log-colors --log-prefix --log-timestamps --perf --no-perf
    --image-min-tokens --mtmd-batch-max-tokens --media-path
"""
# These limit the draft tokens. One of them may set --draft_tokens; the rest are ignored.
DRAFT_LIMITS = "--draft --draft-n --draft-max --spec-draft-n-max --spec-ngram-mod-n-max"
IGNORED = frozenset(
    [*f"{_IGNORED} {DRAFT_LIMITS} --spec-type".split(), *N_CPU_MOE, *DRAFT_FILE, *DRAFT_REPO]
)
_DEVICE = r"(?:[A-Za-z]+\d+|Metal|BLAS)"  # as llama.cpp names them; none of ours looks like this
_NAMES_MMPROJ = re.compile(r"(-mm|--mmproj)(=|$)")
_NEGATIVE = r"-\d+(\.\d*)?"
# Ignored if the value matches: the flag then asks for what we do anyway, or steers only llama.cpp.
NEUTRAL = {
    "--reasoning-format": "auto|deepseek",
    "--seed": "-1",
    "-s": "-1",
    "--device": rf"none|{_DEVICE}(?:,{_DEVICE})*",
    "--dry-base": r"0(\.\d*)?",  # llama-server ignores a base below 1 too.
    # These values stand for the model's own.
    "--image-max-tokens": r"0|-\d+",
    **dict.fromkeys(("--rope-freq-base", "--rope-freq-scale", "--yarn-orig-ctx"), r"0+(\.0*)?"),
    **dict.fromkeys(("--yarn-ext-factor", "--yarn-attn-factor"), _NEGATIVE),
    **dict.fromkeys(("--yarn-beta-fast", "--yarn-beta-slow"), _NEGATIVE),
}
# A reranker is often started with --embedding too.
ROLES = {
    "--embedding": "embedding",
    "--embeddings": "embedding",
    "--rerank": "rerank",
    "--reranking": "rerank",
    "--pooling=rank": "rerank",
}


class Translation(NamedTuple):
    words: list[str]  # the arguments, with our flags' names
    ignored: list[str]  # the flags that were dropped as meaningless here
    cache: cache_types.Choice | None  # if a flag for the KV cache's type took effect


def is_flag(word: str) -> bool:
    """Whether a word is a flag, and not a value such as -1."""
    return bool(re.match(r"--|-[A-Za-z]", word))


def translate(arguments: Sequence[str]) -> Translation:
    words: list[str] = []
    ignored: list[tuple[str, str]] = []
    cache_flags: list[tuple[str, str]] = []
    last: dict[str, object] = {}  # the settings for which the last flag wins
    breakers: list[str] = []
    adapters: dict[str, list[str]] = {}
    draft: dict[bool, str] = {}  # by whether it is a repository
    hub_file, roles = None, set()
    rest = list(arguments)
    while rest:
        word = rest.pop(0)
        flag, equals, _ = word.replace("_", "-").partition("=")
        if not is_flag(word) or word == "--":
            words.append(word)
            continue
        has_value = bool(equals or (rest and (flag == BREAKER or not is_flag(rest[0]))))
        value = word.partition("=")[2] if equals or not has_value else rest.pop(0)
        if flag in HUB_FILE:
            hub_file = value
        elif flag == "--no-mmproj-auto" and any(map(_NAMES_MMPROJ.match, arguments)):
            continue  # It only stops the search for a file.
        elif flag in MMPROJ_DEVICE and has_value:
            last["mmproj_device"] = "cpu" if value == "none" else value.replace("CUDA", "cuda:")
        elif flag in MMPROJ_OFFLOAD:
            offloads = MMPROJ_OFFLOAD[flag] != (value.lower() in FALSE)
            last["mmproj_device"] = "auto" if offloads else "cpu"
        elif flag in MMPROJ_URL:
            raise FatalError(f"{flag} is not supported; download the file, and name it in --mmproj")
        elif flag in TOGGLES:
            setting, turns_on = TOGGLES[flag]
            last[setting] = turns_on != (value.lower() in FALSE)
        elif flag in N_CPU_MOE and re.fullmatch(r"[0-9]{1,9}", value):
            last["n_cpu_moe"] = int(value)
        elif flag in DRAFT_FILE + DRAFT_REPO and value and value.isprintable():
            draft[flag in DRAFT_REPO] = value
        elif flag in TENSOR_SPLIT:
            last["tensor_split"] = value.encode(errors="replace").decode()
        elif flag in cache_types.PARTS:
            (cache_flags if value else ignored).append((flag, value))
        elif flag == BREAKER:
            if not value:
                raise FatalError(f"{BREAKER} needs a value")
            breakers.append(value)
        elif flag in ADAPTERS and value:
            if flag == "--lora-scaled" and rest and NUMBER.fullmatch(rest[0]):
                value += f":{rest.pop(0)}"  # Older releases take the scale as a second value.
            adapters.setdefault(flag, []).append(value)
        elif flag == "--rope-scaling" and value.lstrip().startswith("{"):
            words += expand_rope_scaling(value)
        elif role := ROLES.get(f"{flag}={value}" if has_value else flag):
            roles.add(role)
        elif flag in IGNORED or (flag in NEUTRAL and re.fullmatch(NEUTRAL[flag], value)):
            ignored.append((flag, value))
        elif flag == "--pooling":
            if value not in ("mean", "cls", "last"):
                raise FatalError("bad --pooling: it must be mean, cls, last or rank")
            last["pooling"] = value
        elif not (OURS.get(flag) in AUTOMATIC and re.fullmatch(r"0|-\d+", value)):
            name = f"--{OURS[flag]}" if flag in OURS else word.partition("=")[0]
            words.append(f"{name}={value}" if has_value else name)
    cache = None
    if cache_flags and not any(re.match(r"--kv[-_]dtype\b", word) for word in words):
        cache = cache_types.choose_kv_dtype(cache_flags)
        last["kv_dtype"] = cache.kv_dtype
    else:
        ignored += cache_flags
    if draft:
        last["model_draft"] = _name_draft(draft.get(True), draft.get(False))
    words += [f"--{setting}={value}" for setting, value in last.items()]
    words += [f"{flag}={','.join(values)}" for flag, values in adapters.items()]
    if breakers:
        words.append(f"--dry_sequence_breakers={json.dumps(_read_breakers(breakers))}")
    if roles:
        words.append("--role=rerank" if "rerank" in roles else "--role=embedding")
    if hub_file is not None:
        words = _name_file(words, hub_file)
    source, limit = _draft_limit(ignored)
    if source and not any(re.match(r"--draft[-_]tokens\b", word) for word in words):
        words.append(f"--draft_tokens={limit}")
        ignored = [(flag, value) for flag, value in ignored if flag != source]
    return Translation(words, [flag for flag, _ in ignored], cache)


def hide_secrets(arguments: Sequence[str]) -> list[str]:
    """Return the arguments with *** for each key, token and database URL."""
    words, follows_secret_flag = [], False
    for word in arguments:
        flag, equals, _ = word.partition("=")
        name = OURS.get(flag.replace("_", "-"), flag.lstrip("-").replace("-", "_"))
        is_secret_flag = is_flag(word) and name in SECRETS
        if is_secret_flag and equals:
            words.append(f"{flag}=***")
        else:
            words.append("***" if follows_secret_flag else word)
        follows_secret_flag = is_secret_flag and not equals
    return words


def _read_breakers(values: Sequence[str]) -> list[str]:
    """As in llama-server, "none" drops the breakers before it, and backslashes escape."""

    def unescape(match: re.Match[str]) -> str:
        return chr(int(match[1], 16)) if match[1] else _ESCAPES.get(match[2], match[0])

    breakers: list[str] = []
    for value in values:
        text = re.sub(r"\\(?:x([0-7][0-9a-fA-F])|(.))", unescape, value)
        breakers = [] if value == "none" else [*breakers, text]
    return breakers


def _name_file(words: Sequence[str], file: str) -> list[str]:
    model = next((word for word in words if word.startswith("--model=")), None)
    if not (model and file.endswith(".gguf")):
        raise FatalError("--hf-file needs the name of a .gguf file, and a repository in --hf-repo")
    named = f"{model.partition(':')[0]}:{file.rpartition('/')[2]}"
    return [named if word == model else word for word in words]


def _name_draft(repo: str | None, file: str | None) -> str | None:
    """Beside a repository, a file's name chooses one of its files, as in llama-server."""
    return f"{repo.partition(':')[0]}:{file.rpartition('/')[2]}" if repo and file else repo or file


def _draft_limit(flags: Sequence[tuple[str, str]]) -> tuple[str | None, int]:
    """Return the flag that limits the draft tokens, if any, and its limit.

    As in llama-server, repeated --spec-type flags add up, and the last number wins.
    """
    if {value for flag, value in flags if flag == "--spec-type"} == {"none"}:
        return "--spec-type", 0
    for flag, value in reversed(flags):
        if flag in DRAFT_LIMITS.split() and re.fullmatch(r"[0-9]{1,10}", value):
            return flag, min(int(value), MAX_DRAFT_TOKENS)
    return None, 0
