"""Normalised scores, and statistics over games and seeds."""

import numpy as np
from scipy import stats

from tools.references import ATARI_SCORES, MINATAR_SCORES
from tools.scripts import is_atari

STATISTICS = ["mean", "median", "IQM"]


def reference(script: str) -> dict[str, tuple[float, float]]:
    return ATARI_SCORES if is_atari(script) else MINATAR_SCORES


def score_name(script: str) -> str:
    return "Human Normalised Score" if is_atari(script) else "MinAtar Normalised Score"


def normalise(script: str, game: str, scores: np.ndarray) -> np.ndarray:
    """0 is random play; 100 is a human (Atari) or the paper's best baseline (MinAtar)."""
    low, high = reference(script)[game]
    return 100 * (scores - low) / (high - low)


def aggregate(*games: np.ndarray, axis: int = -1) -> np.ndarray:
    """The mean and median of the games' means, and the interquartile mean of all runs. Seeds lie along `axis`."""
    means = np.array([game.mean(axis) for game in games])
    return np.array([means.mean(0), np.median(means, 0), stats.trim_mean(np.concatenate(games, axis), 0.25, axis)])


def interval(*games: np.ndarray) -> np.ndarray | None:
    """95% intervals of `aggregate` (low, high), from resampling each game's seeds. None if some game has only one."""
    if min(game.shape[-1] for game in games) < 2:
        return None
    result = stats.bootstrap(games, aggregate, n_resamples=2000, axis=-1, method="percentile", rng=0)
    return np.array(result.confidence_interval)
