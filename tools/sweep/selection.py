"""The flags that narrow or widen an experiment. The sweep and the report take the same ones."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(kw_only=True)
class Selection:
    games: tuple[str, ...] = ()  # in place of the experiment's
    seeds: tuple[int, ...] = ()  # in place of the experiment's
    script: Path | None = None  # your copy of a script, in place of the one that it was copied from
    grid: tuple[str, ...] = ()  # script flags to cross the experiment with, like learning-rate=1e-4,1e-3
