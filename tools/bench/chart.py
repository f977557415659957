"""The comparison as a small SVG: a bar for each row, on which 1x is the peer."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from tools.bench.comparison import Outcome

_AHEAD, _BEHIND = "#2b7bba", "#d1603d"


def draw(outcomes: list[Outcome], path: Path) -> None:
    shown = [outcome for outcome in outcomes if outcome.rival == outcome.row.rivals[0]]
    labels = [f"{outcome.row.label.replace('`', '')}\nagainst {outcome.rival.client}" for outcome in shown]
    speeds = [outcome.speed for outcome in shown]
    # Text stays text and ids are not random, so that the file is small and changes only with the figures.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "warmfs", "font.size": 9}):
        figure = Figure((8, 0.8 + 0.42 * len(shown)), layout="constrained")
        axes = figure.subplots()
        bars = axes.barh(labels, speeds, 0.6, color=[_AHEAD if speed >= 1 else _BEHIND for speed in speeds])
        axes.bar_label(bars, fmt="%.2fx", padding=3)
        axes.axvline(1, color="0.3", linewidth=1, zorder=0)
        axes.set_xlim(0, 1.15 * max(*speeds, 1))
        axes.set_xlabel("Speed of warmfs as a multiple of the peer's")
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
        figure.savefig(path, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
