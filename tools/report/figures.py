"""The report's figures. Each view draws nothing if the runs cannot support it."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from tools.report.drawing import backing, curve_figure, finish, grid, styles
from tools.report.labels import NEITHER, SETUP, method, setting, setups, varying, with_controls
from tools.report.scores import interval, mean, normalise, score_name
from tools.report.tables import with_slopes
from tools.scripts import NETWORK, is_atari

MOST_PANELS = 16
FEWEST_DOTS = 6  # in a scatter plot
DOTS: dict[str, Any] = {"marker": "o", "markersize": 3.5, "linestyle": ""}


class Picture(NamedTuple):
    name: str
    caption: str
    figure: Figure


type Pictures = Iterator[Picture]
type Panels = dict[str, pd.DataFrame]


def split(runs: pd.DataFrame, by: str | pd.Series) -> Panels:
    return dict(iter(runs.groupby(by, sort=False)))


def plain(runs: pd.DataFrame) -> pd.DataFrame:
    return runs[(runs.method == "baseline") | (runs.method == "SN" + runs.layers)]


def baselines(runs: pd.DataFrame, setup: str) -> pd.DataFrame:
    """The setup's baseline, and its controls with another ε."""
    return runs[(runs.setup == setup) & runs.method.str.fullmatch(r"baseline(, ε × .*)?")]


def with_most_games(runs: pd.DataFrame) -> pd.DataFrame:
    """The runs whose scores can be compared: those of the setups and methods with the largest set of scored games."""
    scored = runs.dropna(subset="low")
    if scored.empty:
        return scored
    games = scored.groupby(["setup", "method"]).game.transform(lambda own: " ".join(sorted(set(own))))
    return scored[games == max(games.value_counts().index, key=lambda names: names.count(" "))]


def scores(runs: pd.DataFrame) -> pd.Series:
    """For each setup and method, the mean over games of the best normalised score."""
    by_game = normalise(runs.best, runs).groupby([runs.setup, runs.method, runs.game], sort=False).mean()
    return by_game.groupby(level=["setup", "method"], sort=False).mean()


def by_seed(runs: pd.DataFrame) -> list[np.ndarray]:
    return [own.to_numpy() for _, own in runs.groupby("game").best]


def highest(panels: Panels, most: int) -> tuple[Panels, str]:
    """The panels with the highest scores, in their given order, and a sentence that says so if any were dropped."""
    if len(panels) <= most:
        return panels, ""
    best = scores(pd.concat(panels.values())).fillna(-np.inf).to_dict()
    top = {name: max(map(best.__getitem__, zip(own.setup, own.method, strict=True))) for name, own in panels.items()}
    kept = sorted(panels, key=lambda name: -top[name])[:most]
    note = f" These are the {most} of {len(panels)} setups with the highest scores."
    return {name: own for name, own in panels.items() if name in kept}, note


def over_time(runs: pd.DataFrame) -> pd.DataFrame:
    return runs[runs.results.map(lambda results: len(results["step"]) > 1).astype(bool)]  # one point is no curve


def across_games(name: str, title: str, panels: Panels, fewest_games: int = 1) -> Pictures:
    """Normalised curves, each panel on the games that all of its methods have."""
    kept, note = highest(panels, MOST_PANELS)
    drawn = []
    for key, runs in kept.items():
        runs = over_time(runs.dropna(subset="low"))
        runs = runs[runs.groupby("game").method.transform("nunique") == runs.method.nunique()]
        if runs.game.nunique() >= fewest_games:
            drawn.append((key, runs))
    if drawn:
        yield Picture(name, f"{title}.{note}", curve_figure(title, drawn))


def by_setting(runs: pd.DataFrame, suffix: str) -> Pictures:
    """If one number is all that varies in a family's setups, or else in its methods: the score against it."""
    own_flags = sorted({name for settings in runs.settings for name in settings} - {*SETUP, *NEITHER})
    numbers = [name for name in (*SETUP, *own_flags) if pd.api.types.is_any_real_numeric_dtype(setting(runs, name))]
    names = varying(runs, SETUP) or [name for name in numbers if setting(runs, name).nunique() > 1]
    if len(names) != 1 or names[0] not in numbers:
        return
    [name] = names
    runs = runs.assign(x=setting(runs, name), line=[method(run, without=name) for run in runs.itertuples()])
    compared = with_most_games(runs)
    panels = dict(list(split(runs, "game").items())[:MOST_PANELS])
    y_label = "mean return"
    if compared.game.nunique() > 1:
        panels = {"": compared.assign(best=normalise(compared.best, compared))}
        y_label = score_name(runs.origin.iloc[0])
    if all(own.groupby("line").x.nunique().max() < 2 for own in panels.values()):
        return
    flag, style = name.replace("_", "-"), styles(runs.assign(method=runs.line))
    axes = grid([backing(own) for own in panels.values()], flag, y_label)
    for panel, own in zip(axes, panels.values(), strict=True):
        for line, same in own.groupby("line", sort=False):
            points = {x: by_seed(at) for x, at in same.groupby("x", dropna=False)}
            for x in [x for x in points if np.isnan(x)]:  # a method that does not have the setting
                panel.axhline(float(mean(*points.pop(x))), **style[line])
            if points:
                panel.plot(list(points), [mean(*games) for games in points.values()], marker=".", **style[line])
                bounds = np.array([interval(mean, *games) for games in points.values()])
                panel.vlines(list(points), *bounds.T, color=style[line]["color"], alpha=0.4)
        values = np.unique(own.x.dropna())
        if len(values) and values[0] > 0 and values[-1] >= 4 * values[0]:
            panel.set_xscale("log")
        if len(values) <= 8:
            panel.set_xticks(values, [f"{x:g}" for x in values])
            panel.minorticks_off()
    title = f"Best evaluation by {flag}: {runs.family.iloc[0]}"
    yield Picture(re.sub(r"\W", "-", f"score-by-{flag}{suffix}"), f"{title}.", finish(axes, title))


def overview(runs: pd.DataFrame) -> Pictures:
    for atari, suite in runs.groupby(runs.origin.map(is_atari)):
        panels, note = highest(split(suite, "setup"), MOST_PANELS)
        panels = {setup: with_most_games(own) for setup, own in panels.items()}
        name = "across-atari" if atari else "across-minatar"
        fewest_games = 2 if suite.family.nunique() == 1 else 1  # or it would only repeat the returns
        for picture in across_games(name, "Mean across games", panels, fewest_games):
            yield picture._replace(caption=picture.caption + note)


def by_game(runs: pd.DataFrame, most: int) -> Pictures:
    """For each setup: returns (Figures 19, 20 and 22), rank (Figure 21) and radii (Figure 13)."""
    kept, note = highest(split(over_time(runs), "setup"), most)
    figures = {setup: [("", own) for _, own in same.groupby("game")] for setup, same in kept.items()}
    if runs.game.nunique() == runs.family.nunique() == 1 and len(kept) > 1:  # the setups then stand side by side
        figures = {runs.game.iloc[0]: list(kept.items())}
    for number, (title, panels) in enumerate(figures.items(), start=1):
        columns = set.intersection(*(set(results) for _, own in panels for results in own.results))
        figure = curve_figure(title, panels, "mean_return", "mean return")
        yield Picture(f"returns-{number}", f"Returns: {title}.{note}", figure)
        if "effective_rank" in columns:
            figure = curve_figure(title, panels, "effective_rank", "effective rank")
            yield Picture(f"rank-{number}", f"Effective rank of the features (Figure 21): {title}.{note}", figure)
        if layers := [layer for layer in range(-1, -13, -1) if f"radius_{layer}" in columns]:
            radii = [(f"{name}\nlayer {layer}".strip(), own) for layer in layers for name, own in panels[:4]]
            names = [f"radius_{layer}" for layer in layers for _ in panels[:4]]
            caption = f"Radii of the raw weights (Figure 13), in up to four columns: {title}.{note}"
            yield Picture(f"radii-{number}", caption, curve_figure(title, radii, names, "spectral radius ρ"))


def denominators(runs: pd.DataFrame, most: int) -> Pictures:
    """The two terms of Adam's denominator under mulEps, and the ε that the baseline keeps."""
    runs = over_time(runs[setting(runs, "scheduler") == "mul-eps"])
    runs = runs[runs.results.map({"scaled_eps", "median_sqrt_v"}.issubset).astype(bool)]
    kept, note = highest(split(runs, "setup"), most)
    for number, (setup, own) in enumerate(kept.items(), start=1):
        panels = []
        for (name, _), same in list(own.groupby(["method", "game"], sort=False))[:MOST_PANELS]:
            terms = {
                "ρ ε": [results["scaled_eps"] for results in same.results],
                "median √v̂": [results["median_sqrt_v"] for results in same.results],
                "ε": [np.full(len(run.results["step"]), run.settings["optimizer_eps"]) for run in same.itertuples()],
            }
            lines = [
                same.assign(method=term, results=[r | {"term": y} for r, y in zip(same.results, ys, strict=True)])
                for term, ys in terms.items()
            ]
            panels.append((str(name), pd.concat(lines)))
        figure = curve_figure(setup, panels, "term", "term of Adam's denominator")
        yield Picture(f"denominator-{number}", f"Adam's denominator under mulEps: {setup}.{note}", figure)


def by_network(runs: pd.DataFrame) -> Pictures:
    own = with_most_games(plain(runs))
    sized = own[own.groupby(setups(own, without=NETWORK)).setup.transform("nunique") > 1]
    yield from across_games("network-size", "By network size (Figures 11 and 12)", split(sized, "setup"))


def by_regulariser(runs: pd.DataFrame) -> Pictures:
    panels, runs = {}, with_controls(runs)
    rivals = runs[runs.method.str.fullmatch(r"batch norm|penalty \w+ \S+")].dropna(subset="low")
    for setup, own in split(rivals, "setup").items():
        kinds = own.method.str.replace(r" [\d.e+-]+$", "", regex=True)
        best = [scores(with_most_games(same)).idxmax()[1] for _, same in own.groupby(kinds)]
        title = ", ".join(name.removeprefix("penalty ") for name in best if name != "batch norm")
        sn = runs[(runs.setup == setup) & (runs.method == "SN[-2]")]
        own = own.assign(method=kinds)[own.method.isin(best)]
        panels[f"{setup}\n{title}".strip()] = pd.concat([baselines(runs, setup), sn, own])
    yield from across_games("regularisers", "Regularisers, each at its best coefficient (Figure 16)", panels)


def by_lipschitz(runs: pd.DataFrame) -> Pictures:
    panels = {}
    for (setup, layers), own in runs[setting(runs, "lipschitz").notna()].groupby(["setup", "layers"], sort=False):
        baseline = runs[(runs.setup == setup) & (runs.method == "baseline")]
        panels[f"{setup}, layers {layers}"] = pd.concat([baseline, own])
    yield from across_games("lipschitz", "By Lipschitz constant λ (Figure 10)", panels)


def by_scheduler(runs: pd.DataFrame) -> Pictures:
    panels, runs = {}, with_controls(runs)
    for (setup, layers), own in runs[setting(runs, "scheduler").notna()].groupby(["setup", "layers"], sort=False):
        sn = runs[(runs.setup == setup) & (runs.method == f"SN{layers}")]
        own = own.assign(method=own.method.str.replace(layers, "", regex=False))
        panels[f"{setup}, layers {layers}"] = pd.concat([baselines(runs, setup), sn, own])
    yield from across_games("schedulers", "Spectral schedulers (Figure 18)", panels)


def by_optimiser(runs: pd.DataFrame) -> Pictures:
    """For a learning rate that varies with something else. Each network has its own line, so none are averaged."""
    runs = with_most_games(runs)
    varied = varying(runs, SETUP)
    if "learning_rate" not in varied or len(varied) < 2:
        return
    y_label, style = score_name(runs.origin.iloc[0]), styles(runs)
    caption = f"A dot is the best score of one setup and method ({backing(runs)})."
    dots = runs.drop_duplicates(["setup", "method"]).join(scores(runs).rename("score"), on=["setup", "method"])
    dots = dots.assign(**{name: setting(dots, name) for name in ("optimizer", "optimizer_eps", "learning_rate")})
    dots["cell"] = [f"{dot.optimizer}, ε = {dot.optimizer_eps}" for dot in dots.itertuples()]
    dots["cell"] = dots.cell.where(dots.optimizer != "sgd", "sgd")
    cells = split(dots.sort_values(["optimizer", "optimizer_eps", "learning_rate"]), "cell")
    if dots.groupby(["method", setups(dots, without=["learning_rate"])]).size().max() > 1:
        axes = grid(list(cells), "learning rate", y_label, shared=True)
        for panel, cell in zip(axes, cells.values(), strict=True):
            for (name, _), same in cell.groupby(["method", setups(cell, without=["learning_rate"])]):
                panel.semilogx(same.learning_rate, same.score, marker=".", linewidth=0.8, **style[name])
        yield Picture("optimisers", caption, finish(axes, "Score by learning rate and ε (Figure 8)"))

    ranked = dots[dots.method == "SN[-2]"].sort_values("score")
    if cells := {name: own for name, own in split(ranked, "optimizer").items() if len(own) >= FEWEST_DOTS}:
        axes = grid(list(cells), "setups, sorted by SN[-2]'s score", y_label, shared=True)
        for panel, cell in zip(axes, cells.values(), strict=True):
            places = {setup: place for place, setup in enumerate(cell.setup)}
            for name, same in dots[dots.setup.isin(places)].groupby("method", sort=False):
                panel.plot(same.setup.map(places), same.score, **style[name] | DOTS)
        yield Picture("sorted-settings", caption, finish(axes, "Optimiser settings, sorted (Figure 9)"))


def by_smoothness(runs: pd.DataFrame, most: int) -> Pictures:
    runs = with_slopes(plain(runs))
    runs = runs[runs.groupby([setups(runs, without=NETWORK), "game"]).seed.transform("size") >= FEWEST_DOTS]
    kept, note = highest(split(runs, setups(runs, without=NETWORK)), most)
    for number, (setup, own) in enumerate(kept.items(), start=1):
        games, style = split(own, "game"), styles(own)
        axes = grid(list(games), "Jacobian norm", "best mean return")
        for panel, game in zip(axes, games.values(), strict=True):
            for name, same in game.groupby("method", sort=False):
                panel.plot(same.slope, same.best, **style[name] | DOTS)
        caption = f"Smoothness and score (Figure 14). A dot is one run at its best evaluation.{note}"
        yield Picture(f"smoothness-{number}", caption, finish(axes, setup))


def pictures(runs: pd.DataFrame, most: int) -> Pictures:
    for family, own in runs.groupby("family"):
        yield from by_setting(own, f"-{family.lower()}" if runs.family.nunique() > 1 else "")
    yield from overview(runs)
    minatar = runs[runs.family == "MinAtar DQN"]
    if len(minatar):
        for view in (by_network, by_regulariser, by_lipschitz, by_scheduler, by_optimiser):
            yield from view(minatar)
        yield from by_smoothness(minatar, most)
    yield from by_game(runs, most)
    yield from denominators(runs, most)
