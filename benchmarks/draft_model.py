"""Speculation with a draft model: what it gains on code, and what it costs where it misses."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from statistics import median

from benchmarks import BenchmarkError, client
from benchmarks.assets import LARGE, SMALL, File, make_gguf
from benchmarks.client import Reply, Request
from benchmarks.drafts import MAX_COST, PAIRS_PER_RUN, cost_row, median_interval, plain_text
from benchmarks.race import LEAST_CONTEXT_TOKENS, MAX_FINALISTS, Rules
from benchmarks.report import header, row, verdict
from benchmarks.servers import Ours, Peer, Pool, Server, serve
from benchmarks.workloads import tokenize

TARGET_TYPES = ("Q8_0", "Q4_K_M")
DRAFT = File(SMALL, "Q8_0")
WRONG_DRAFT = File(SMALL, "Q4_1", is_random=True)
LEAST_RATIO = 1.4  # to llama-server
NUM_TOKENS, NUM_HEAT_TOKENS = 96, 48
TASKS = (
    "Write a Python function that merges two sorted lists into one sorted list.",
    "Write a Python class for a least recently used cache, with get and put methods.",
    "Write a C function that reverses a singly linked list, with the struct that it needs.",
    "Write a JavaScript function that fetches JSON from a URL, and retries up to three times.",
    "Write a Python script that counts the words in a text file and prints the ten most common.",
    "Write a Java method that checks whether the brackets in a string are balanced.",
)
# The peer's drafts: short ones, long ones that end where its confidence falls, and with n-grams.
_SHORT, _SURE = "--spec-draft-n-max 3", "--spec-draft-n-max 8 --spec-draft-p-min 0.75"
PEER_FLAGS = (
    f"-fa on --spec-type draft-simple {_SHORT}",
    f"-fa off --spec-type draft-simple {_SHORT}",
    f"-fa off --spec-type draft-simple {_SHORT} --spec-draft-p-min 0.5",
    "-fa off --spec-type draft-simple --spec-draft-n-max 7 --spec-draft-p-min 0.5",
    f"-fa off --spec-type draft-simple {_SURE}",
    f"-fa off --spec-type ngram-mod,draft-simple {_SURE}",
    "-fa off --spec-type none",
)


def code_request(task: str, num_tokens: int = NUM_TOKENS) -> Request:
    prompt = tokenize(f"<|im_start|>user\n{task}<|im_end|>\n<|im_start|>assistant\n")
    return Request(prompt, num_tokens, 0, fields={"temperature": 0, "cache_prompt": False})


def draft_model_report(files: Sequence[File], rules: Rules) -> Iterator[str]:
    yield (
        f"Greedy replies of {NUM_TOKENS} tokens to {len(TASKS)} requests for code, with {DRAFT} as "
        "the draft model. The ratio is of our rate with it to each row's: the median over the "
        "replies (and its 95% interval).\n"
    )
    yield header("File", "Server", "Tokens/s", "Drafted", "Accepted", "Ratio", "Verdict")
    for file in _list_targets(files):
        yield from _race(file, rules)


def draft_misses_report(files: Sequence[File], rules: Rules) -> Iterator[str]:
    num_pairs = PAIRS_PER_RUN * rules.num_rounds * rules.num_repetitions
    yield (
        f"The time that a draft model with random weights ({WRONG_DRAFT}) adds to a reply: the "
        f"median of {num_pairs} pairs (and its 95% interval). The target is under {MAX_COST:.0%}.\n"
    )
    yield header("File", "Text", "Tokens", "Drafted", "Accepted", "Cost", "Verdict")
    for file in _list_targets(files):
        with serve(_ours(file, rules, WRONG_DRAFT)) as running:
            yield cost_row(running.port, file, "sampled", plain_text, num_pairs)


def _list_targets(files: Sequence[File]) -> list[File]:
    return [File(LARGE, file.type) for file in files if file.type in TARGET_TYPES]


def _race(file: File, rules: Rules) -> Iterator[str]:
    ours, alone = _ours(file, rules, DRAFT), _ours(file, rules)
    # Each side's server, the fields that its requests add, and the ratio that we must reach.
    sides: dict[str, tuple[Server, Mapping[str, int], float | None]] = {
        "ours, with the draft model": (ours, {}, None),
        "ours, with n-grams alone": (alone, {}, None),
        "ours, plain": (alone, {"speculative.n_max": 0}, 1),
    }
    for peer in _choose_peers(file, rules) if rules.only != "ours" else ():
        sides[f"llama-server {peer.flags.partition(' -md')[0]}"] = peer, {}, LEAST_RATIO
    replies: dict[str, list[Reply]] = {name: [] for name in sides}
    with Pool() as pool:
        for server in dict.fromkeys(server for server, _, _ in sides.values()):
            with pool.use(server) as running:
                client.complete_all(running.port, [code_request("Sort a list.", NUM_HEAT_TOKENS)])
        for turn, task in enumerate(TASKS * rules.num_rounds * rules.num_repetitions):
            # Odd turns run backwards, so that a drift in the machine's speed favours nobody.
            for name, (server, fields, _) in [*sides.items()][:: -1 if turn % 2 else 1]:
                request = code_request(task)
                with pool.use(server) as running:
                    request = replace(request, fields={**request.fields, **fields})
                    replies[name] += client.complete_all(running.port, [request])
                print(f"  {name}: {replies[name][-1].decode_rate:.1f}", file=sys.stderr)
    drafted, _, plain, *_ = replies.values()
    if [reply.text for reply in drafted] != [reply.text for reply in plain]:
        raise BenchmarkError("the draft model changed a reply")
    for (name, own), (_, _, target) in zip(replies.items(), sides.values(), strict=True):
        ratios = [a.decode_rate / b.decode_rate for a, b in zip(drafted, own, strict=True)]
        low, high = median_interval(ratios)
        yield row(
            file,
            name,
            f"{median(reply.decode_rate for reply in own):.1f}",
            sum(reply.num_drafted for reply in own),
            sum(reply.num_accepted for reply in own),
            "" if own is drafted else f"{median(ratios):.2f} ({low:.2f} to {high:.2f})",
            verdict(median(ratios) >= target) if target else "",
        )


def _ours(file: File, rules: Rules, draft: File | None = None) -> Ours:
    flags = f"--draft_model {make_gguf(draft)}" if draft else ""
    return Ours(str(make_gguf(file)), 1, rules.num_threads, flags)


def _choose_peers(file: File, rules: Rules) -> list[Peer]:
    """Return llama-server with its fastest flag sets. Each is tried on a task for each round."""
    rates = {}
    for flags in PEER_FLAGS:
        flags = f"-np 1 {flags} -md {make_gguf(DRAFT)}"
        peer = Peer(str(make_gguf(file)), rules.num_threads, LEAST_CONTEXT_TOKENS, flags)
        with serve(peer) as running:
            tasks = TASKS[: rules.num_rounds]
            requests = [code_request(task, NUM_HEAT_TOKENS) for task in tasks]
            replies = [client.complete_all(running.port, [each])[0] for each in requests]
        rates[peer] = median(reply.decode_rate for reply in replies)
        print(f"  {flags}: {rates[peer]:.1f}", file=sys.stderr)
    return sorted(rates, key=rates.__getitem__)[-MAX_FINALISTS:]
