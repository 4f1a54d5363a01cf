"""The cost of rejected draft tokens: one server, with speculation on and off in turn."""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from statistics import median

from benchmarks import BenchmarkError, client
from benchmarks.assets import File, make_gguf
from benchmarks.client import Reply, Request
from benchmarks.race import Rules
from benchmarks.report import header, row, verdict
from benchmarks.servers import Ours, serve

MAX_COST = 0.03
PAIRS_PER_RUN = 6
NUM_TOKENS = 48
PLAIN_IDS = range(1000, 30000)
DICE_IDS = range(2000, 2016)


def plain_text(seed: int) -> Request:
    return Request(random.Random(seed).choices(PLAIN_IDS, k=16), NUM_TOKENS, seed)


def misleading_text(seed: int) -> Request:
    """Return a request whose prompt and reply are random draws from only 16 tokens.

    Nearly every bigram has occurred before, so the drafter finds matches, but its draft tokens are
    right only by chance.
    """
    prompt = random.Random(0).choices(DICE_IDS, k=768)
    fields = {
        "logit_bias": [[token, 100] for token in DICE_IDS],
        "temperature": 100,
        "top_k": len(DICE_IDS),
        "top_p": 1,
    }
    return Request(prompt, NUM_TOKENS, seed, fields=fields)


TEXTS = {"sampled": plain_text, "full of false matches": misleading_text}


def drafts_report(files: Sequence[File], rules: Rules) -> Iterator[str]:
    num_pairs = PAIRS_PER_RUN * rules.num_rounds * rules.num_repetitions
    yield (
        f"The time that speculation adds to {NUM_TOKENS} tokens which it cannot guess: the median "
        f"of {num_pairs} pairs (and its 95% interval). The target is under {MAX_COST:.0%}.\n"
    )
    yield header("File", "Text", "Tokens", "Drafted", "Accepted", "Cost", "Verdict")
    for file in files:
        with serve(Ours(str(make_gguf(file)), 1, rules.num_threads)) as running:
            for name, make_request in TEXTS.items():
                yield cost_row(running.port, file, name, make_request, num_pairs)


def cost_row(
    port: int, file: File, name: str, make_request: Callable[[int], Request], num_pairs: int
) -> str:
    client.complete_all(port, [make_request(num_pairs)])
    pairs = [_pair(port, make_request(seed)) for seed in range(num_pairs)]
    costs = [off.decode_rate / on.decode_rate - 1 for on, off in pairs]
    low, high = median_interval(costs)
    return row(
        file,
        name,
        sum(on.num_tokens for on, _ in pairs),
        sum(on.num_drafted for on, _ in pairs),
        sum(on.num_accepted for on, _ in pairs),
        f"{median(costs):+.1%} ({low:+.1%} to {high:+.1%})",
        verdict(median(costs) < MAX_COST),
    )


def median_interval(values: Sequence[float]) -> tuple[float, float]:
    """Return a 95% confidence interval for the median.

    The number of values below the true median is binomial, whatever their distribution.
    """
    outside = max(0, round(len(values) / 2 - 0.98 * math.sqrt(len(values))) - 1)
    ordered = sorted(values)
    return ordered[outside], ordered[-1 - outside]


def _pair(port: int, request: Request) -> tuple[Reply, Reply]:
    """Return the replies with speculation and without. The order alternates with the seed."""
    without = replace(request, fields={**request.fields, "speculative.n_max": 0})
    step = -1 if request.seed % 2 else 1
    on, off = [client.complete_all(port, [each])[0] for each in [request, without][::step]][::step]
    if off.num_drafted:
        raise BenchmarkError("the server drafted for a request that had turned speculation off")
    return on, off
