"""Read run folders, and say which could not be used."""

import csv
import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from tools.plan import PlannedRun
from tools.scripts import SCRIPTS, load


@dataclass
class Run:
    path: Path
    script: str
    args: Any  # the script's `Args`
    step: int  # how far it has got
    results: dict[str, np.ndarray]  # the columns of results.csv

    def until(self, step: int) -> "Run":
        """The run as if it had been asked for `step` steps."""
        kept = self.results["step"] <= step
        results = {name: column[kept] for name, column in self.results.items()}
        return replace(self, args=replace(self.args, total_timesteps=step), results=results)


@dataclass
class Collection:
    runs: list[Run] = field(default_factory=list)
    left_out: dict[str, list[str]] = field(default_factory=dict)  # the reason, and a line for each run

    def leave_out(self, reason: str, line: object) -> None:
        self.left_out.setdefault(reason, []).append(str(line))


def parse_results(table: str) -> dict[str, np.ndarray]:
    try:
        names, *rows = (row for row in csv.reader(table.splitlines()) if "".join(row).strip())
        columns = np.array(rows, float).reshape(len(rows), len(names)).T
    except ValueError as error:
        raise ValueError(f"results.csv must be a header, then full rows of numbers between commas ({error})") from error
    results = {name.strip().lower(): column for name, column in zip(names, columns, strict=True)}
    if not np.isfinite([results["step"], results["mean_return"]]).all() or any(np.diff(results["step"]) <= 0):
        raise ValueError("results.csv must have rising steps and finite returns")
    return results


def read_run(path: Path) -> Run:
    """Raises ValueError, with the cause, for a folder that holds no readable run."""
    try:
        config = json.loads((path / "config.json").read_text(encoding="utf-8-sig"))
        if config["script"] not in SCRIPTS or config["format"] != load(config["script"]).FORMAT:
            raise ValueError(f"it is from {config['script']!r} in format {config['format']}")
        module = load(config["script"])
        args = module.tidy(module.Args(**config["settings"]))
        if args.game not in module.GAMES:
            raise ValueError(f"there is no game {args.game!r}")
        table = (path / "results.csv").read_text(encoding="utf-8-sig") if config["step"] else "step,mean_return"
        results = parse_results(table)
        return Run(path, config["script"], args, int(config["step"]), results)
    except KeyError as error:
        raise ValueError(f"it lacks {error}") from error
    except (OSError, TypeError, AttributeError, csv.Error) as error:
        raise ValueError(error) from error


def key(run: Run | PlannedRun) -> tuple[str, ...]:
    return run.script, *load(run.script).identity(vars(run.args))


def collect(folder: Path, wanted: list[PlannedRun] | None = None, steps: int | None = None) -> Collection:
    """The finished runs under `folder`, or those of them that are `wanted`, each cut at the length asked for."""
    collection, found = Collection(), []
    for path in sorted({file.parent for name in ("config.json", "results.csv") for file in folder.rglob(name)}):
        try:
            found.append(read_run(path))
        except ValueError as error:
            collection.leave_out("unreadable", f"{path}: {error}")

    if wanted is not None:
        lengths = {key(run): run.args.total_timesteps for run in wanted}
        found = [run.until(lengths[key(run)]) for run in found if key(run) in lengths]
        present = set(map(key, found))
        for planned in wanted:
            if key(planned) not in present:
                collection.leave_out("missing", planned.command())

    seen: dict[tuple[tuple[str, ...], int], Path] = {}
    for run in found:
        run = run.until(steps) if steps else run
        length = run.args.total_timesteps
        if run.step < length:
            collection.leave_out("unfinished", f"{run.path}: at step {run.step:,} of {length:,}")
        elif not len(run.results["step"]):
            collection.leave_out("never evaluated", run.path)
        elif (first := seen.setdefault((key(run), length), run.path)) != run.path:
            collection.leave_out("repeated", f"{run.path}: the same settings and seed as {first}")
        else:
            collection.runs.append(run)
    return collection
