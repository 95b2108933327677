"""How figures look: an agent's colour, a grid of panels, a curve."""

import math
import textwrap
import zlib
from typing import NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from tools.agents import Agent, count
from tools.scores import interval, normalise, score_name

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


class Line(NamedTuple):
    agent: Agent
    label: str


Panel = tuple[str, list[Line]]  # a title, and its lines


def colour(agent: Agent) -> str | tuple[float, ...]:
    """It depends on the method alone, so an agent has one colour in every figure of every report."""
    scheduler = agent["scheduler"] if agent["scheduler"] != "sn" else None
    name = scheduler or agent["gradient_penalty"] or ("batch norm" if agent["batch_norm"] else agent.layers)
    return COLOURS.get(name) or colormaps["tab20b"](zlib.crc32(name.encode()) % 20)


def grid(titles: list[str], x_label: str, y_label: str, columns: int = 0, shared: bool = False) -> list[Axes]:
    columns = columns or (len(titles) if len(titles) <= 4 else 4 if len(titles) <= 24 else 6)
    rows = math.ceil(len(titles) / columns)
    figure = Figure(figsize=(max(6, 3.3 * columns), 2.7 * rows + 1.3), layout="constrained")
    panels = list(figure.subplots(rows, columns, squeeze=False, sharey=shared).flat)
    for spare in panels[len(titles) :]:
        spare.remove()
    for i, (panel, title) in enumerate(zip(panels, titles, strict=False)):
        lines = [textwrap.fill(line, 44, break_on_hyphens=False) for line in title.splitlines()]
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
    entries = {label: handle for p in panels for handle, label in zip(*p.get_legend_handles_labels(), strict=True)}
    columns = max(1, int(figure.get_figwidth() / (0.8 + 0.085 * max(map(len, entries)))))
    figure.set_figheight(figure.get_figheight() + 0.22 * (len(entries) // columns))
    figure.legend(entries.values(), entries, loc="outside lower center", ncols=columns, frameon=False)
    figure.suptitle(textwrap.fill(title, int(10 * figure.get_figwidth()), break_on_hyphens=False), fontsize=11)
    return figure


def backing(agents: list[Agent]) -> str:
    """Like "4 games, 10 seeds" or "breakout, 1 seed", for agents that have the same games."""
    games = list(agents[0].games)
    seeds = count((len(runs) for agent in agents for runs in agent.games.values()), "seed")
    return f"{games[0] if len(games) == 1 else count([len(games)], 'game')}, {seeds}"


def curve_figure(title: str, panels: list[Panel], column: str | list[str] = "", y_label: str = "") -> Figure:
    """Means over training, with 95% bands. They show a column of the results, or else the normalised score."""
    first = panels[0][1][0].agent
    titles = [f"{name}\n{backing([line.agent for line in lines])}".strip() for name, lines in panels]
    axes = grid(titles, "agent steps", y_label or score_name(first.script), shared=not column)
    columns = column if isinstance(column, list) else [column] * len(panels)
    labels: dict[object, list[str]] = {}  # lines of one colour are told apart by their dashes
    for panel, (_, lines), name in zip(axes, panels, columns, strict=True):
        for agent, label in lines:
            steps, games = agent.curves(list(agent.games), name or "mean_return")
            if not name:
                games = [normalise(agent.script, game, x) for game, x in zip(agent.games, games, strict=True)]
            alike = labels.setdefault(colour(agent), [])
            alike += [label] * (label not in alike)
            style = {"linestyle": DASHES[alike.index(label) % len(DASHES)], "marker": "." if len(steps) < 4 else ""}
            panel.plot(steps, np.mean([x.mean(1) for x in games], 0), color=colour(agent), label=label, **style)  # type: ignore[arg-type]
            if (bounds := interval(*games)) is not None:
                panel.fill_between(steps, bounds[0, 0], bounds[1, 0], color=colour(agent), alpha=0.15, linewidth=0)
        panel.xaxis.set_major_formatter(EngFormatter(sep=""))
        panel.set_xlim(left=0)
    return finish(axes, title)
