"""One workload's race: who enters, in what order they run, and the best of each side."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Literal

from benchmarks import client
from benchmarks.assets import fetch_model
from benchmarks.servers import Ours, Peer, Server, serve
from benchmarks.workloads import Workload

# Flags whose best run is below this share of the peer's leading median stop for the round.
CONTENDING_SHARE = 0.85
SPARE_SLOT_TOKENS = 128


@dataclass(frozen=True)
class Rules:
    num_threads: int
    num_rounds: int
    num_repetitions: int  # in each round
    only: Literal["ours", "peer"] | None


@dataclass(frozen=True)
class Result:
    server: Server
    scores: list[float]

    @property
    def score(self) -> float:
        return median(self.scores)


def race(workload: Workload, rules: Rules) -> tuple[Result | None, Result | None]:
    """Our result and the best rival's; None for a side that did not run."""
    ours, rivals = _entrants(workload, rules)
    scores: dict[Server, list[float]] = {server: [] for server in ours + rivals}
    model = fetch_model(workload.model_id)
    for turn in range(rules.num_rounds):
        # Odd rounds run backwards, so that a drift in the machine's speed favours nobody.
        for server in reversed(scores) if turn % 2 else scores:
            with serve(server) as running:
                client.complete_all(running.port, workload.warm_up().requests(model, "warm-up"))
                for repetition in range(rules.num_repetitions):
                    requests = workload.requests(model, f"{turn}.{repetition}")
                    replies = client.complete_all(running.port, requests)
                    workload.check(replies)
                    scores[server].append(workload.score(replies))
                    if is_outrun(server, scores):
                        break
            print(f"  {server}:", *(f"{score:.1f}" for score in scores[server]), file=sys.stderr)
    return best(ours, scores), best(rivals, scores)


def best(servers: Sequence[Server], scores: Mapping[Server, list[float]]) -> Result | None:
    results = [Result(server, scores[server]) for server in servers if scores[server]]
    return max(results, key=lambda result: result.score, default=None)


def is_outrun(server: Server, scores: Mapping[Server, list[float]]) -> bool:
    """Whether these are flags of the peer that other flags clearly beat."""
    leader = best([other for other in scores if isinstance(other, Peer)], scores)
    if leader is None or not isinstance(server, Peer):
        return False
    return max(scores[server]) < CONTENDING_SHARE * leader.score


def _entrants(workload: Workload, rules: Rules) -> tuple[list[Server], list[Server]]:
    model_id, num_ranks = workload.model_id, workload.num_ranks
    if num_ranks > 1:
        if rules.only == "peer":
            return [], []
        return [Ours(model_id, num_ranks, 1)], [Ours(model_id, 1, num_ranks)]
    slot_tokens = workload.num_prompt_tokens + workload.num_reply_tokens + SPARE_SLOT_TOKENS
    peers: list[Server] = [
        Peer(model_id, rules.num_threads, workload.num_clients * slot_tokens, flags)
        for flags in workload.peer_flags
    ]
    return (
        [] if rules.only == "peer" else [Ours(model_id, 1, rules.num_threads)],
        [] if rules.only == "ours" else peers,
    )
