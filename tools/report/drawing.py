"""How figures look: a method's colour, a grid of panels, a curve."""

import math
import textwrap
import zlib
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.ticker import EngFormatter

from tools.report.labels import count
from tools.report.scores import interval, mean, normalise, score_name

COLOURS = {
    "[]": "#333333",
    "[-2]": "#d62728",
    "[-3]": "#1f77b4",
    "[-4]": "#2ca02c",
    "[-1]": "#e377c2",
    "[-1,-2]": "#bcbd22",
    "[-2,-3]": "#ff7f0e",
    "[-3,-4]": "#17becf",
    "[-1,-2,-3]": "#8c564b",
    "[-2,-3,-4]": "#9467bd",
    "div-out": "#3949ab",
    "div-grad": "#00897b",
    "mul-eps": "#d4a800",
    "batch norm": "#8c9eb5",
    "sum": "#7cb342",
    "each": "#8e24aa",
    "max": "#03a9f4",
}
DASHES = ["-", "--", ":", "-.", (0, (7, 2, 1, 2, 1, 2)), (0, (1, 3))]

type Panel = tuple[str, pd.DataFrame]  # a title, and the runs in it. Those with the same `method` make a line.


def literal(text: str) -> str:
    return text.replace("$", r"\$")  # or matplotlib reads mathematics


def styles(runs: pd.DataFrame) -> dict[str, dict[str, Any]]:
    """For each method. A colour means the same in every report, and lines that share one differ in their dashes."""
    found: dict[str, dict[str, Any]] = {}
    for run in runs.drop_duplicates("method").itertuples():
        scheduler = run.settings.get("scheduler") if run.settings.get("scheduler") != "sn" else None
        rival = run.settings.get("gradient_penalty") or (run.settings.get("batch_norm") and "batch norm")
        name = str(scheduler or rival or run.layers)
        colour = COLOURS.get(name) or colormaps["tab20b"](zlib.crc32(name.encode()) % 20)
        dashes = DASHES[sum(style["color"] == colour for style in found.values()) % len(DASHES)]
        found[run.method] = {"color": colour, "linestyle": dashes, "label": literal(run.method)}
    return found


def grid(titles: list[str], x_label: str, y_label: str, columns: int = 0, shared: bool = False) -> list[Axes]:
    columns = columns or (len(titles) if len(titles) <= 4 else 4 if len(titles) <= 24 else 6)
    rows = math.ceil(len(titles) / columns)
    figure = Figure(figsize=(max(6, 3.3 * columns), 2.7 * rows + 1.3), layout="constrained")
    panels = list(figure.subplots(rows, columns, squeeze=False, sharey=shared).flat)
    for spare in panels[len(titles) :]:
        spare.remove()
    for i, (panel, title) in enumerate(zip(panels, titles, strict=False)):
        lines = [textwrap.fill(line, 44, break_on_hyphens=False) for line in literal(title).splitlines()]
        panel.set_title("\n".join(lines), fontsize=9)
        panel.set_xlabel(x_label if i + columns >= len(titles) else "")
        panel.set_ylabel(y_label if i % columns == 0 else "")
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(alpha=0.25)
    return panels[: len(titles)]


def finish(panels: list[Axes], title: str) -> Figure:
    """Add the title, and one legend for all panels."""
    figure = panels[0].get_figure(root=True)
    assert figure is not None
    entries = {str(line.get_label()): line for panel in panels for line in panel.lines}
    columns = max(1, int(figure.get_figwidth() / (1 + 0.085 * max(map(len, entries)))))
    figure.set_figheight(figure.get_figheight() + 0.22 * (len(entries) // columns))
    figure.legend(entries.values(), entries, loc="outside lower center", ncols=columns, frameon=False, handlelength=3)
    figure.suptitle(textwrap.fill(literal(title), int(10 * figure.get_figwidth()), break_on_hyphens=False), fontsize=11)
    ConstrainedLayoutEngine(w_pad=0.1).execute(figure)  # left to the figure, this costs a second drawing
    figure.set_layout_engine(None)
    return figure


def backing(runs: pd.DataFrame) -> str:
    """Like "4 games, 10 seeds" or "breakout, 1 seed"."""
    games = runs.game.unique()
    seeds = count(runs.groupby(["setup", "method", "game"]).size(), "seed")
    return f"{games[0] if len(games) == 1 else count([len(games)], 'game')}, {seeds}"


def curves(runs: pd.DataFrame, column: str) -> tuple[np.ndarray, list[np.ndarray]]:
    """The steps at which every run was evaluated, and for each game an array of (steps, seeds)."""
    steps = reduce(np.intersect1d, [results["step"] for results in runs.results])

    def values(run: Any) -> np.ndarray:
        own = run.results[column or "mean_return"][np.searchsorted(run.results["step"], steps)]
        return own if column else normalise(own, run)

    return steps, [np.stack([values(run) for run in own.itertuples()], axis=1) for _, own in runs.groupby("game")]


def curve_figure(title: str, panels: list[Panel], column: str | list[str] = "", y_label: str = "") -> Figure:
    """Means over training, with 95% bands. They show a column of the results, or else the normalised score."""
    everything = pd.concat([runs for _, runs in panels])
    style = styles(everything)
    titles = [f"{name}\n{backing(runs)}".strip() for name, runs in panels]
    shared = not column or (isinstance(column, str) and everything.game.nunique() == 1)
    per_row = len(panels) // len(set(column)) if isinstance(column, list) else 0  # a row for each of the columns
    y_label = y_label or score_name(everything.origin.iloc[0])
    axes = grid(titles, "agent steps", y_label, per_row if per_row > 1 else 0, shared)
    columns = column if isinstance(column, list) else [column] * len(panels)
    for panel, (_, runs), name in zip(axes, panels, columns, strict=True):
        for method, own in runs.groupby("method", sort=False):
            steps, games = curves(own, name)
            panel.plot(steps, mean(*games), marker="." if len(steps) < 4 else "", **style[method])
            panel.fill_between(steps, *interval(mean, *games), color=style[method]["color"], alpha=0.15, linewidth=0)
        panel.xaxis.set_major_formatter(EngFormatter(sep=""))
        panel.set_xlim(left=0)
    return finish(axes, title)
