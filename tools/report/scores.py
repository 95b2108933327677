"""Normalised scores, and statistics over games and seeds."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import stats

from tools.report.references import ATARI_SCORES, MINATAR_SCORES
from tools.scripts import SCRIPTS, is_atari

AGGREGATES = ["mean", "median", "IQM"]  # what `aggregate` returns
COMPARISONS = ["difference", "P(improvement)"]  # and `comparison`


def reference(origin: str, game: str) -> tuple[float, float]:
    """The scores that count as 0 and 100: random play, and a human (Atari) or the paper's best baseline (MinAtar)."""
    known = ATARI_SCORES if is_atari(origin) else MINATAR_SCORES if origin in SCRIPTS else {}
    return known.get(game, (np.nan, np.nan))


def score_name(origin: str) -> str:
    return "Human Normalised Score" if is_atari(origin) else "MinAtar Normalised Score"


def normalise(scores: Any, runs: Any) -> Any:
    """`runs` is one row of the table of runs, or as many as there are scores."""
    return 100 * (scores - runs.low) / (runs.high - runs.low)


def mean(*games: np.ndarray, axis: int = -1) -> np.ndarray:
    """The mean of the games' means. Seeds lie along `axis`."""
    return np.mean([game.mean(axis) for game in games], 0)


def aggregate(*games: np.ndarray, axis: int = -1) -> np.ndarray:
    """The mean and median of the games' means, and the interquartile mean of all runs."""
    means = np.array([game.mean(axis) for game in games])
    return np.array([means.mean(0), np.median(means, 0), stats.trim_mean(np.concatenate(games, axis), 0.25, axis)])


def comparison(*games: np.ndarray, axis: int = -1) -> np.ndarray:
    """One method's games, then the same games of another: the difference of their means, and the probability of
    improvement (Agarwal et al., 2021), which is the chance that on a random game a run of the first beats one of the
    second. A tie counts half.
    """
    first, second = games[: len(games) // 2], games[len(games) // 2 :]
    chances = []
    for ours, theirs in zip(first, second, strict=True):
        x, y = np.moveaxis(ours, axis, -1)[..., :, None], np.moveaxis(theirs, axis, -1)[..., None, :]
        chances.append((x > y).mean((-2, -1)) + (x == y).mean((-2, -1)) / 2)
    return np.array([mean(*first, axis=axis) - mean(*second, axis=axis), np.mean(chances, 0)])


def interval(statistic: Callable[..., np.ndarray], *games: np.ndarray) -> np.ndarray:
    """The 95% interval (low, high), from resampling each game's seeds. NaN if some game has only one."""
    if min(game.shape[-1] for game in games) < 2:
        return np.full((2, *np.shape(statistic(*games))), np.nan)
    batch = max(1, 1_000_000 // sum(game.size for game in games))  # resamples at a time, which bounds the memory
    result = stats.bootstrap(games, statistic, n_resamples=2000, batch=batch, axis=-1, method="percentile", rng=0)
    return np.array(result.confidence_interval)
