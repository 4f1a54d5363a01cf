"""Draws the results as one chart: a panel for each workload, a pair of bars for each file."""

import textwrap
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks import BenchmarkError
from benchmarks.report import ordered_races
from benchmarks.results import Race, Results

# Middle tones on no background, which read on light and dark pages alike.
INK, OURS, PEER = "#737d87", "#e8710a", "#8c9bab"
STYLE = {
    "font.size": 10,
    "svg.fonttype": "none",  # text stays text, and the file small
    "svg.hashsalt": "race",  # the same results give the same bytes
    "text.color": INK,
    "ytick.labelcolor": INK,
}
TITLES = {
    "solo": "One stream",
    "prefill": "A 1,024-token prompt",
    "crowd": "16 clients at once",
    "deep": "After 2,048 tokens",
    "team": "8 clients, one prefix",
    "edit, against n-grams": "An edit, with n-grams",
}
# The kinds of model that share the panels, by the prefix of their workloads' names.
KINDS = {"": "", "moe_": "MoE ", "hybrid_": "Hybrid "}
NUM_COLUMNS = 3
BAR_HEIGHT = 0.38


def draw_chart(results: Results, path: Path) -> None:
    races = [race for race in ordered_races(results) if race.ratio]
    bars = {
        title: {
            kind + race.file: race
            for prefix, kind in KINDS.items()
            for race in races
            if race.title == prefix + name
        }
        for name, title in TITLES.items()
    }
    panels = [(title, by_label) for title, by_label in bars.items() if by_label]
    if not panels:
        raise BenchmarkError("there is nothing to draw: no race against the peer has both sides")
    rows = [panels[start : start + NUM_COLUMNS] for start in range(0, len(panels), NUM_COLUMNS)]
    heights = [max(len(by_label) for _, by_label in row) for row in rows]
    with matplotlib.rc_context(STYLE):
        figure = Figure((10, 0.7 + sum(0.4 + 0.38 * h for h in heights)), layout="constrained")
        grid = figure.add_gridspec(len(rows), NUM_COLUMNS, height_ratios=heights)
        for index, panel in enumerate(panels):
            axes = figure.add_subplot(grid[index])
            _draw_panel(axes, *panel)
            axes.set_ylim(heights[index // NUM_COLUMNS] - 0.5, -0.5)
        figure.legend(
            axes.containers,
            ["llama_serve", "llama-server at its best flags"],
            loc="outside upper center",
            ncols=2,
            frameon=False,
        )
        figure.supxlabel(
            f"Tokens per second; each pair has its own scale. {results.machine}", fontsize=9
        )
        figure.savefig(path, transparent=True, metadata={"Date": None})


def _draw_panel(axes: Axes, title: str, races: dict[str, Race]) -> None:
    pairs = [(r.ours.score, r.rival.score) for r in races.values() if r.ours and r.rival]
    ours = [(a / max(a, b), f"{a:,.0f} ({a / b:.1f}×)") for a, b in pairs]
    peer = [(b / max(a, b), f"{b:,.0f}") for a, b in pairs]
    for side, color, shift in ((ours, OURS, -BAR_HEIGHT / 2), (peer, PEER, BAR_HEIGHT / 2)):
        lengths, labels = zip(*side, strict=True)
        bars = axes.barh([i + shift for i in range(len(races))], lengths, BAR_HEIGHT, color=color)
        axes.bar_label(bars, labels, padding=3, fontsize=9)
    axes.set_title(title, loc="left", fontsize=10, fontweight="bold")
    axes.set_yticks(range(len(races)), [textwrap.fill(label, 21) for label in races], fontsize=8)
    axes.set(xticks=[], xlim=(0, 1.8), frame_on=False)
    axes.tick_params(length=0)
