"""Lets a llama-server command line start this server.

Flags that would change the replies and that we lack, such as --lora, are in neither table, so they
stay errors.
"""

import re
from collections.abc import Sequence

RENAMED = {
    "model": "-m -hf -hfr --hf-repo",
    "alias": "-a",
    "max_seq_len": "-c --ctx-size",
    "max_batch_size": "-np --parallel",
    "max_gen_len": "-n --predict --n-predict",
    "threads": "-t",
    "seed": "-s",
    "temperature": "--temp",
}
OURS = {theirs: ours for ours, names in RENAMED.items() for theirs in names.split()}
AUTOMATIC = ("max_seq_len", "max_batch_size", "max_gen_len", "threads")  # when 0 or negative

# These steer llama.cpp's own placement, batching, caching, speculation and logs.
_IGNORED = """
    -ngl --gpu-layers --n-gpu-layers -sm --split-mode -ts --tensor-split -mg --main-gpu -dev
    --device -ot --override-tensor -cmoe --cpu-moe -ncmoe --n-cpu-moe -fit --fit -fitt --fit-target
    -fitc --fit-ctx --numa --mlock --mmap --no-mmap -lm --load-mode -nkvo --no-kv-offload -nr
    --no-repack --no-op-offload --prio --poll -tb --threads-batch --threads-http
    -fa --flash-attn -b --batch-size -ub --ubatch-size -cb --cont-batching -nocb --no-cont-batching
    -ctk --cache-type-k -ctv --cache-type-v --cache-reuse --cache-prompt -cram --cache-ram -kvu
    --kv-unified -no-kvu --no-kv-unified -dt --defrag-thold --swa-full -ctxcp --ctx-checkpoints
    --keep --context-shift --no-context-shift -sps --slot-prompt-similarity --warmup --no-warmup
    -md --model-draft -hfd --hf-repo-draft -ngld --gpu-layers-draft --draft --draft-max --draft-min
    --draft-p-min --spec-type --spec-default
    --log-file --no-slots
    --jinja --no-jinja --slots --props --metrics --webui --no-webui --ui --no-ui --no-mmproj -to
    --timeout -v --verbose -lv --verbosity --log-verbosity --log-disable --log-colors --log-prefix
    --log-timestamps --perf --no-perf
"""
IGNORED = frozenset(_IGNORED.split())
# With these values, a flag asks for what we do anyway.
NEUTRAL = {"--reasoning-format": ("auto", "deepseek"), "--seed": ("-1",), "-s": ("-1",)}


def is_flag(word: str) -> bool:
    """Unlike a value such as -1."""
    return bool(re.match(r"--|-[A-Za-z]", word))


def translate(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """The arguments in our words, and the flags that were dropped as having no meaning here."""
    words: list[str] = []
    ignored: list[str] = []
    rest = list(arguments)
    while rest:
        word = rest.pop(0)
        flag, equals, _ = word.replace("_", "-").partition("=")
        if not is_flag(word) or word == "--":
            words.append(word)
            continue
        has_value = bool(equals or (rest and not is_flag(rest[0])))
        value = word.partition("=")[2] if equals or not has_value else rest.pop(0)
        if flag in IGNORED or value in NEUTRAL.get(flag, ()):
            ignored.append(flag)
        elif not (OURS.get(flag) in AUTOMATIC and re.fullmatch(r"0|-\d+", value)):
            name = f"--{OURS[flag]}" if flag in OURS else word.partition("=")[0]
            words.append(f"{name}={value}" if has_value else name)
    return words, ignored
