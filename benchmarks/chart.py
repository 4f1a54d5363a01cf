"""Draws the results as one chart: a panel for each workload, a pair of bars for each file."""

from itertools import groupby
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
    "deep": "After 2,048 tokens",
    "prefill": "A 1,024-token prompt",
    "crowd": "16 clients at once",
    "team": "8 clients, one prefix",
    "edit, against n-grams": "An edit, both speculating",
}
NUM_COLUMNS = 3
BAR_HEIGHT = 0.38


def draw_chart(results: Results, path: Path) -> None:
    races = [race for race in ordered_races(results) if race.ratio and race.title in TITLES]
    panels = [list(group) for _, group in groupby(races, lambda race: race.title)]
    if not panels:
        raise BenchmarkError("there is nothing to draw: no race against the peer has both sides")
    rows = [panels[start : start + NUM_COLUMNS] for start in range(0, len(panels), NUM_COLUMNS)]
    heights = [max(map(len, row)) for row in rows]
    with matplotlib.rc_context(STYLE):
        figure = Figure((10, 0.7 + sum(0.4 + 0.45 * h for h in heights)), layout="constrained")
        grid = figure.add_gridspec(len(rows), NUM_COLUMNS, height_ratios=heights)
        for index, panel in enumerate(panels):
            axes = figure.add_subplot(grid[index])
            _draw_panel(axes, panel)
            axes.set_ylim(heights[index // NUM_COLUMNS] - 0.5, -0.5)
        figure.legend(
            axes.containers,
            ["llama_serve", "llama-server at its best flags"],
            loc="outside upper center",
            ncols=2,
            frameon=False,
        )
        figure.supxlabel(f"Tokens per second on SmolLM2 GGUF files. {results.machine}", fontsize=10)
        figure.savefig(path, transparent=True, metadata={"Date": None})


def _draw_panel(axes: Axes, races: list[Race]) -> None:
    ours = [race.ours.score for race in races if race.ours]
    peer = [race.rival.score for race in races if race.rival]
    our_labels = [f"{a:,.0f} ({a / b:.1f}×)" for a, b in zip(ours, peer, strict=True)]
    for scores, labels, color, shift in (
        (ours, our_labels, OURS, -BAR_HEIGHT / 2),
        (peer, [f"{score:,.0f}" for score in peer], PEER, BAR_HEIGHT / 2),
    ):
        bars = axes.barh([i + shift for i in range(len(races))], scores, BAR_HEIGHT, color=color)
        axes.bar_label(bars, labels, padding=3, fontsize=9)
    axes.set_title(TITLES[races[0].title], loc="left", fontsize=10, fontweight="bold")
    axes.set_yticks(range(len(races)), [race.file for race in races])
    axes.set(xticks=[], xlim=(0, 1.6 * max(ours + peer)), frame_on=False)
    axes.tick_params(length=0)
