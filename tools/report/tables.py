"""The report's tables, and how they are written."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

from tools.report.labels import count, setting, setups, with_controls
from tools.report.references import TABLE_5, TABLE_8, TABLE_8_GAMES
from tools.report.scores import AGGREGATES, COMPARISONS, aggregate, comparison, interval, normalise, score_name
from tools.scripts import NETWORK, is_atari

type Measure = Callable[[pd.DataFrame], pd.DataFrame]  # a row for each run, with a column for each thing measured
type Statistic = Callable[..., np.ndarray]


class Table(NamedTuple):
    name: str
    title: str
    caption: str
    frame: pd.DataFrame


def run_scores(runs: pd.DataFrame) -> pd.DataFrame:
    runs = runs.assign(steps=setting(runs, "total_timesteps"), folder=[str(path.absolute()) for path in runs.path])
    return runs[["setup", "method", "game", "seed", "steps", "best", "last", "folder", "fingerprint"]]


def game_scores(runs: pd.DataFrame) -> pd.DataFrame:
    groups = runs.groupby(["setup", "method", "game"], sort=False)
    table = groups[["best", "last", "low", "high"]].mean()
    table.insert(0, "seeds", groups.size())
    return table.rename(columns={"low": "normalised 0", "high": "normalised 100"}).reset_index()


def evaluations(runs: pd.DataFrame) -> pd.DataFrame:
    scores = {name: normalise(runs[name], runs) for name in ("best", "last")}
    return pd.DataFrame(scores).rename_axis(columns="evaluation")


def last_probes(runs: pd.DataFrame) -> pd.DataFrame:
    """NaN where a run did not log what is needed."""
    last = pd.DataFrame([{name: x[-1] for name, x in results.items()} for results in runs.results], runs.index)
    last = last.reindex(columns=last.columns.union(["effective_rank", "radius_-2"]))
    others = last.filter(like="radius_").drop(columns="radius_-2").max(axis=1)
    probes = {"effective rank": last.effective_rank, "radius of -2 / largest other": last["radius_-2"] / others}
    return pd.DataFrame(probes).rename_axis(columns="probe")


def by_agent(runs: pd.DataFrame, measures: pd.DataFrame) -> Iterator[tuple[Any, dict[str, np.ndarray]]]:
    """For each setup and method: its first run, and for each game an array of (measures, seeds)."""
    values, games, rows = measures.to_numpy().T, runs.game.to_numpy(), list(runs.itertuples())
    for places in sorted(runs.groupby(["setup", "method"]).indices.values(), key=min):
        yield rows[places[0]], {game: values[:, places[games[places] == game]] for game in np.unique(games[places])}


def support(n_games: int, scores: list[np.ndarray]) -> dict[str, Any]:
    return {"games": n_games, "each with": count((game.shape[1] for game in scores), "seed")}


def estimates(statistic: Statistic, names: list[str], measures: pd.Index, games: list[np.ndarray]) -> Iterator[dict]:
    """A row for each measure: the statistic's values, which have these names, with their intervals."""
    values, (low, high) = statistic(*games), interval(statistic, *games)
    for j, measure in enumerate(measures):
        cells = {measures.name: measure}
        for i, name in enumerate(names):
            cells |= {name: values[i, j], f"{name} low": low[i, j], f"{name} high": high[i, j]}
        yield cells


def aggregates(runs: pd.DataFrame, measure: Measure) -> pd.DataFrame:
    measures, rows = measure(runs), []
    for first, by_game in by_agent(runs, measures):
        games = list(by_game.values())
        labels = {"setup": first.setup, "method": first.method} | support(len(games), games)
        rows += [labels | cells for cells in estimates(aggregate, AGGREGATES, measures.columns, games)]
    return pd.DataFrame(rows)


def differences(runs: pd.DataFrame, measure: Measure) -> pd.DataFrame:
    """Within a setup, each method against the baseline, and against SN on its own layers or else on layer -2."""
    runs = with_controls(runs)
    measures, rows = measure(runs), []
    agents = list(by_agent(runs, measures))
    values = {(first.setup, first.method): by_game for first, by_game in agents}
    for first, ours in agents:
        sn = "SN[-2]" if first.layers == "[]" else f"SN{first.layers}"
        for other in ("baseline", sn):
            theirs = values.get((first.setup, other), {})
            shared = [game for game in ours if game in theirs]
            if shared and first.method not in ("baseline", other):
                games = [side[game] for side in (ours, theirs) for game in shared]
                labels = {"setup": first.setup, "method": first.method, "against": other} | support(len(shared), games)
                rows += [labels | cells for cells in estimates(comparison, COMPARISONS, measures.columns, games)]
    return pd.DataFrame(rows)


def beside_table_8(runs: pd.DataFrame) -> pd.DataFrame:
    rows, runs = [], runs[runs.origin.map(is_atari) & runs.game.isin(TABLE_8_GAMES)]
    for first, by_game in by_agent(runs, evaluations(runs)):
        games = list(by_game.values())
        labels = {"setup": first.setup, "method": first.method} | support(len(games), games)
        mean, median, _ = aggregate(*games)[:, 0]
        paper = TABLE_8.get((first.script, first.method), (np.nan, np.nan))
        ours = {"steps": first.settings["total_timesteps"], "mean": mean, "median": median}
        rows.append(labels | ours | {"paper's mean": paper[0], "paper's median": paper[1]})
    return pd.DataFrame(rows)


def with_slopes(runs: pd.DataFrame) -> pd.DataFrame:
    """The runs that have a Jacobian norm, with that of their best evaluation as `slope`."""
    slopes = [r["jacobian_norm"][r["mean_return"].argmax()] if "jacobian_norm" in r else np.nan for r in runs.results]
    return runs.assign(slope=slopes).dropna(subset="slope")


def correlations(runs: pd.DataFrame) -> pd.DataFrame:
    rows = []
    chosen = with_slopes(runs[runs.method.isin(["baseline", "SN[-2]"])])
    for (setup, game), own in chosen.groupby([setups(chosen, without=NETWORK), "game"], sort=False):
        if len(own) >= 3 and own.slope.nunique() > 1 and own.best.nunique() > 1:
            spearman = stats.pearsonr(own.slope.rank(), own.best.rank())  # spearmanr has no interval
            low, high = spearman.confidence_interval()
            ours = {"runs": len(own), "Spearman": spearman.statistic, "Spearman low": low, "Spearman high": high}
            rows.append({"setup": setup, "game": game} | ours | {"paper's": TABLE_5.get(game, np.nan)})
    return pd.DataFrame(rows)


def tables(runs: pd.DataFrame) -> Iterator[Table]:
    scored = runs.dropna(subset="low")
    for name, own in scored.groupby(scored.origin.map(score_name)):
        caption = (
            "Mean and median are over the games' means; the interquartile mean (IQM) is over all runs. In brackets, "
            "95% stratified bootstrap intervals, where every game has two seeds or more; from few seeds they are too "
            "narrow. Compare only rows with the same games."
        )
        yield Table(name.lower().replace(" ", "-"), name, caption, aggregates(own, evaluations))
    caption = (
        "Normalised scores on the games that both methods have. The difference is that of the means. P(improvement) is "
        "the chance that on a random game a run of the method beats a run of the other. Intervals are as above."
    )
    yield Table("differences", "Differences between methods", caption, differences(scored, evaluations))
    caption = "Best evaluations. The paper's figures are from 54 games and 50,000,000 steps."
    yield Table("table-8", "Beside the paper's Table 8", caption, beside_table_8(runs))
    caption = "Raw scores: the mean over seeds of each run's best and last evaluation."
    yield Table("games", "Scores by game", caption, game_scores(runs))
    probed = runs[np.isfinite(last_probes(runs)).all(axis=1)]
    caption = "At the last evaluation, over the runs that logged both. A ratio above 1 says that layer -2's is largest."
    yield Table("probes", "Rank and radii", caption, aggregates(probed, last_probes))
    caption = "As for the scores. P(improvement) is here the chance of a larger value."
    yield Table("probe-differences", "Differences in rank and radii", caption, differences(probed, last_probes))
    caption = (
        "Jacobian norm against best score, over the baseline and SN[-2] runs of every network size. The 95% interval "
        "is Fisher's, on the ranks."
    )
    yield Table("table-5", "Smoothness and score, beside the paper's Table 5", caption, correlations(runs))


def write_csv(frame: pd.DataFrame, file: Path) -> None:
    """Text that a spreadsheet would take for a formula gets an apostrophe in front."""
    frame.replace(r"^(?=[-+=@\t\r])", "'", regex=True).to_csv(file, index=False, encoding="utf-8-sig")


def escape(text: str) -> str:
    """Text that Markdown shows as it is, on one line."""
    return re.sub(r"[\\`*<>|&$~]|\b_|_\b|(?<=\])[(\[]", r"\\\g<0>", " ".join(text.split()))


def as_markdown(frame: pd.DataFrame) -> str:
    """Rounded, and with each interval in the cell of its value."""

    def number(x: Any) -> str:
        return "" if pd.isna(x) else f"{x:.3f}" if abs(x) < 1 else f"{x:.2f}"

    text = frame.apply(lambda column: column.map(number) if column.dtype == float else column.map(str).map(escape))
    for name in [*AGGREGATES, *COMPARISONS, "Spearman"]:
        if f"{name} low" in text:
            low, high = text.pop(f"{name} low"), text.pop(f"{name} high")
            text[name] += (" [" + low + ", " + high + "]").where(low != "", "")
    return text.to_markdown(index=False, disable_numparse=True)
