"""The report's tables."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

from tools.agents import NETWORK, Agent, count, group
from tools.references import TABLE_5, TABLE_8, TABLE_8_GAMES
from tools.scores import STATISTICS, aggregate, interval, reference, score_name
from tools.scripts import is_atari


class Table(NamedTuple):
    name: str
    title: str
    caption: str
    frame: pd.DataFrame


def describe(agent: Agent) -> dict[str, Any]:
    return {"setup": agent.setup(), "method": agent.method}


def support(agent: Agent) -> dict[str, Any]:
    seeds = count((len(agent.games[game]) for game in agent.scored_games), "seed")
    return {"games": len(agent.scored_games), "each with": seeds}


def run_scores(agents: list[Agent]) -> pd.DataFrame:
    return pd.DataFrame(
        describe(agent)
        | {"game": game, "seed": run.args.seed, "steps": run.args.total_timesteps, "best": best, "last": last}
        | {"folder": str(Path(run.path).absolute())}  # absolute, so that no spreadsheet takes it for a formula
        for agent in agents
        for game, runs in agent.games.items()
        for run, best, last in zip(runs, agent.scores(game, "best"), agent.scores(game, "last"), strict=True)
    )


def game_scores(agents: list[Agent]) -> pd.DataFrame:
    rows = []
    for agent in agents:
        for game in agent.games:
            best, last = agent.scores(game, "best"), agent.scores(game, "last")
            low, high = reference(agent.script).get(game, (np.nan, np.nan))
            row = describe(agent) | {"game": game, "seeds": len(best), "best": best.mean(), "last": last.mean()}
            rows.append(row | {"normalised 0": low, "normalised 100": high})
    return pd.DataFrame(rows)


def normalised_scores(agents: list[Agent]) -> pd.DataFrame:
    rows = []
    for agent in agents:
        games = [np.array(pair) for pair in zip(agent.normalised("best"), agent.normalised("last"), strict=True)]
        values, bounds = aggregate(*games), interval(*games)
        for j, which in enumerate(["best", "last"]):
            row = describe(agent) | support(agent) | {"evaluation": which}
            for i, name in enumerate(STATISTICS):
                low, high = (np.nan, np.nan) if bounds is None else bounds[:, i, j]
                row |= {name: values[i, j], f"{name} low": low, f"{name} high": high}
            rows.append(row)
    return pd.DataFrame(rows)


def beside_table_8(agents: list[Agent]) -> pd.DataFrame:
    rows = []
    for agent in (agent.on(TABLE_8_GAMES) for agent in agents if is_atari(agent.script)):
        if agent.games:
            mean, median, _ = aggregate(*agent.normalised("best"))
            paper = TABLE_8.get((agent.script, agent.method), (np.nan, np.nan))
            ours = {"steps": agent["total_timesteps"], "mean": mean, "median": median}
            rows.append(
                describe(agent) | support(agent) | ours | {"paper's mean": paper[0], "paper's median": paper[1]}
            )
    return pd.DataFrame(rows)


def smoothness(agent: Agent, game: str) -> np.ndarray:
    """For each seed, the Jacobian norm at its best evaluation, and that evaluation's score."""
    results = [run.results for run in agent.games[game]]
    return np.array([(r["jacobian_norm"][r["mean_return"].argmax()], r["mean_return"].max()) for r in results])


def correlations(agents: list[Agent]) -> pd.DataFrame:
    rows = []
    chosen = [agent for agent in agents if agent.method in ("baseline", "SN[-2]") and agent.has("jacobian_norm")]
    for setup, pooled in group(chosen, lambda agent: agent.setup(without=NETWORK)).items():
        for game in sorted({game for agent in pooled for game in agent.games}):
            points = np.concatenate([smoothness(agent, game) for agent in pooled if game in agent.games])
            if len(points) >= 3 and np.ptp(points, axis=0).all():
                row = {"setup": setup, "game": game, "runs": len(points)}
                rows.append(row | {"Spearman": stats.spearmanr(points).statistic, "paper's": TABLE_5.get(game, np.nan)})
    return pd.DataFrame(rows)


def tables(agents: list[Agent]) -> Iterator[Table]:
    for name, scored in group((a for a in agents if a.scored_games), lambda agent: score_name(agent.script)).items():
        caption = (
            "Mean and median are over the games' means; the interquartile mean (IQM) is over all runs. In brackets, "
            "95% stratified bootstrap intervals, where every game has two seeds or more; from few seeds they are too "
            "narrow. Compare only rows with the same games."
        )
        yield Table(name.lower().replace(" ", "-"), name, caption, normalised_scores(scored))
    caption = "Best evaluations. The paper's figures are from 54 games and 50,000,000 steps."
    yield Table("table-8", "Beside the paper's Table 8", caption, beside_table_8(agents))
    caption = "Raw scores: the mean over seeds of each run's best and last evaluation."
    yield Table("games", "Scores by game", caption, game_scores(agents))
    caption = "Jacobian norm against best score, over the baseline and SN[-2] runs of every network size."
    yield Table("table-5", "Smoothness and score, beside the paper's Table 5", caption, correlations(agents))


def as_markdown(frame: pd.DataFrame) -> str:
    """Rounded, and with each interval in the cell of its value."""

    def number(x: Any) -> str:
        return "" if pd.isna(x) else f"{x:.3f}" if abs(x) < 1 else f"{x:.2f}"

    text = frame.apply(lambda column: column.map(number if column.dtype == float else str))
    for name in STATISTICS:
        if f"{name} low" in text:
            low, high = text.pop(f"{name} low"), text.pop(f"{name} high")
            text[name] += (" [" + low + ", " + high + "]").where(low != "", "")
    return text.to_markdown(index=False, disable_numparse=True)
