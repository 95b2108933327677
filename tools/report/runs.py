"""Read run folders, and say which could not be used."""

import io
import json
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from tools.scripts import SCRIPTS, Settings
from tools.sweep.plan import PlannedRun

NOT_THE_RUN = ("total_timesteps", "device", "threads", "run_dir", "force_resume")  # as in the scripts' `identity`
USED = (
    r"step|mean.return|effective.rank|jacobian.norm|radius[ _-]+\d+|scaled.eps|median.sqrt.v"  # columns of results.csv
)
COLUMNS = re.compile(rf"\s*({USED})\s*$")
type LeftOut = dict[str, list[str]]  # the reason, and a line for each run


@dataclass
class Run:
    path: Path
    script: str
    origin: str  # the script that it is, or was copied from
    fingerprint: str | None
    settings: Settings
    step: int  # how far it has got
    results: dict[str, np.ndarray] = field(default_factory=dict)  # the columns of results.csv

    def until(self, step: int) -> Run:
        """The run as if it had been asked for `step` steps."""
        results = {name: column[self.results["step"] <= step] for name, column in self.results.items()}
        return replace(self, settings=self.settings | {"total_timesteps": step}, results=results)


def hashable(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(map(hashable, value))
    return value if isinstance(value, int | float | None) else str(value)


def identity(script: str, settings: Settings) -> tuple[str, frozenset]:
    return script, frozenset((name, hashable(value)) for name, value in settings.items() if name not in NOT_THE_RUN)


def read_config(folder: Path) -> Run:
    """Raises ValueError or OSError, with the cause, for a folder that holds no readable run."""
    try:
        config = json.loads((folder / "config.json").read_bytes())
        settings = {name: hashable(value) for name, value in config["settings"].items()}
        if config["format"] != 1:
            raise ValueError(f"its format is {config['format']!r}, not 1")
        script = str(config["script"])
        settings |= {name: int(settings[name]) for name in ("seed", "total_timesteps")}
        settings["game"] = settings["game"].strip().lower() if script in SCRIPTS else str(settings["game"])
        origin = str(config.get("origin", script))
        return Run(folder, script, origin, config.get("fingerprint"), settings, int(config["step"]))
    except KeyError as error:
        raise ValueError(f"config.json lacks {error}") from error
    except (ValueError, TypeError, AttributeError, OverflowError) as error:
        raise ValueError(f"config.json: {error}") from error


def parse_results(data: bytes) -> dict[str, np.ndarray]:
    """Also as a spreadsheet saves it: with a title, empty rows, semicolons or tabs, and decimal commas."""
    text = data.decode(json.detect_encoding(data), "replace").lower()
    header = re.search(r"[^\r\n]*?([,;\t])[^\r\n]*mean.return|[^\r\n]*mean.return[^\r\n]*?([,;\t])", text)
    if not header:
        raise ValueError("it has no header with step and mean_return")
    text, separator = text[header.start() :], header[1] or header[2]
    decimal = "," if separator != "," and "," in text else "."
    options = {"sep": separator, "decimal": decimal, "skipinitialspace": True, "index_col": False, "low_memory": False}
    table = pd.read_csv(io.StringIO(text), usecols=COLUMNS.match, dtype=float, **options)
    names = [re.sub("radius_+-?", "radius_-", "_".join(name.split())) for name in table.columns]
    results = dict(zip(names, table.to_numpy().T, strict=True))
    if not results.keys() >= {"step", "mean_return"}:
        raise ValueError("it needs the columns step and mean_return")
    filled = np.flatnonzero(~(np.isnan(results["step"]) & np.isnan(results["mean_return"])))
    order = filled[np.argsort(results["step"][filled])]
    results = {name: column[order] for name, column in results.items()}
    if not np.isfinite([results["step"], results["mean_return"]]).all() or not np.diff(results["step"]).all():
        raise ValueError("each row needs a step of its own and a finite mean_return")
    return {name: x for name, x in results.items() if not (len(x) and np.isnan(x).all())}


def read_run(folder: Path) -> Run:
    run = read_config(folder)
    try:
        run.results = parse_results((folder / "results.csv").read_bytes() if run.step else b"step,mean_return")
    except ValueError as error:
        raise ValueError(f"results.csv: {error}") from error
    if run.step and run.settings.get("eval_steps") != 0 and run.step not in run.results["step"]:
        last = run.results["step"].max(initial=0)
        raise ValueError(f"results.csv ends at step {last:,.0f}, but config.json is at step {run.step:,}")
    return run


def run_folders(root: Path) -> Iterator[Path]:
    """At any depth and through symbolic links, each once."""
    seen = set()
    for folder, subfolders, files in root.walk(follow_symlinks=True):
        real = folder.resolve()
        subfolders[:] = [] if real in seen else sorted(subfolders)
        if real not in seen and ("config.json" in files or "results.csv" in files):
            yield folder
        seen.add(real)


def collect(root: Path, wanted: list[PlannedRun] | None = None, steps: int | None = None) -> tuple[list[Run], LeftOut]:
    """The finished runs under `root`, or those that a sweep's plan has `wanted`, each cut at the length asked for."""
    left_out: LeftOut = defaultdict(list)
    found = []
    for folder in run_folders(root):
        try:
            run = read_run(folder)
            found.append((identity(run.script, run.settings), run))
        except (ValueError, OSError) as error:
            left_out["unreadable"].append(f"{folder}: {error}")

    if wanted is not None:
        runs_of = defaultdict(list)
        for key, run in found:
            runs_of[key].append(run)
        found = []
        for planned in wanted:
            key = identity(planned.script.SCRIPT, vars(planned.args))
            found += [(key, run.until(planned.args.total_timesteps)) for run in runs_of[key]]
            if not runs_of[key]:
                left_out["missing"].append(planned.command())

    kept: dict[tuple, Run] = {}
    for key, run in found:
        run = run.until(steps) if steps else run
        length = run.settings["total_timesteps"]
        if run.step < length:
            left_out["unfinished"].append(f"{run.path}: at step {run.step:,} of {length:,}")
        elif not len(run.results["step"]):
            left_out["never evaluated"].append(str(run.path))
        elif (first := kept.setdefault((key, length), run)) is not run:
            left_out["repeated"].append(f"{run.path}: the same settings and seed as {first.path}")
    return list(kept.values()), left_out
