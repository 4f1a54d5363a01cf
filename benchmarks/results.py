"""The results, and the JSON file that keeps them from one run to the next."""

from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

import msgspec

from benchmarks import BenchmarkError


@dataclass(frozen=True)
class Run:
    score: float
    span_s: float  # from the first request to the last token
    num_tokens: int
    num_accepted: int  # the accepted draft tokens among them


@dataclass(frozen=True)
class Side:
    flags: str
    runs: list[Run]

    @property
    def scores(self) -> list[float]:
        return [run.score for run in self.runs]

    @property
    def score(self) -> float:
        return median(self.scores)

    @property
    def span_s(self) -> float:
        return median(run.span_s for run in self.runs)

    @property
    def drafted_share(self) -> float:
        return sum(run.num_accepted for run in self.runs) / sum(run.num_tokens for run in self.runs)


@dataclass(frozen=True)
class Limit:
    """The score at which a workload would saturate the memory bandwidth or the arithmetic."""

    name: str
    score: float


@dataclass(frozen=True)
class Race:
    workload: str
    against: str  # the rival's name, where the workload has several
    file: str
    ours: Side | None  # None for a side that did not run
    rival: Side | None
    target: float
    limit: Limit | None
    target_share: float | None

    @property
    def title(self) -> str:
        return f"{self.workload}, against {self.against}" if self.against else self.workload

    @property
    def ratio(self) -> float | None:
        return self.ours.score / self.rival.score if self.ours and self.rival else None

    @property
    def share(self) -> float | None:
        return self.ours.score / self.limit.score if self.ours and self.limit else None

    @property
    def verdict(self) -> str:
        if self.ratio and self.ratio >= self.target:
            return "met"
        if self.share and self.target_share and self.share >= self.target_share:
            return "met by share"
        return "missed" if self.ratio else "-"


@dataclass
class Results:
    machine: str
    setup: dict[str, str] = field(default_factory=dict)  # versions and limits, of the latest run
    races: dict[str, Race] = field(default_factory=dict)
    sections: dict[str, list[str]] = field(default_factory=dict)  # the other cells' Markdown

    def add(self, race: Race) -> None:
        """Add a result, replacing any earlier result of the same race."""
        self.races[f"{race.title}, {race.file}"] = race

    def save(self, path: Path | None) -> None:
        if path:
            path.write_bytes(msgspec.json.encode(self) + b"\n")

    @classmethod
    def load(cls, path: Path) -> "Results":
        try:
            return msgspec.json.decode(path.read_bytes(), type=cls)
        except (OSError, msgspec.DecodeError) as error:
            raise BenchmarkError(f"cannot read results from {path}: {error}") from error
