"""From an experiment's name and the user's flags to the runs that it needs."""

import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import tyro

from tools.experiments import EXPERIMENTS
from tools.scripts import MINATAR, Settings, as_flags, load


@dataclass
class PlannedRun:
    script: str
    settings: Settings  # those that the experiment or the user gave; the machine that runs it decides the others
    args: Any  # the script's `Args`, with all of them
    path: Path

    def flags(self) -> list[str]:
        return as_flags(self.settings | {"run_dir": self.path})

    def command(self) -> str:
        return shlex.join(["python", f"{self.script}.py", *self.flags()])


def parse_overrides(script: str, flags: Sequence[str]) -> Settings:
    """The settings that `flags` name, read by the script's own parser."""
    names = {flag[2:].split("=")[0].replace("-", "_").removeprefix("no_") for flag in flags if flag.startswith("--")}
    if names & {"game", "seed", "run_dir"}:
        sys.exit("Each run has its own --game, --seed and --run-dir. Use --games, --seeds and --root.")
    args = tyro.cli(load(script).Args, args=flags, prog=f"{script}.py")
    return {name: value for name, value in vars(args).items() if name in names}


def plan(name: str, games: Sequence[str], seeds: Sequence[int], flags: Sequence[str], root: Path) -> list[PlannedRun]:
    """Each run once, seed by seed, so that a sweep stopped early has compared whole seeds."""
    experiment = EXPERIMENTS.get(name.lower().replace("_", "-"))
    if experiment is None:
        sys.exit(f"There is no experiment {name!r}. Choose from {', '.join(EXPERIMENTS)}.")
    scripts = {agent.get("script", MINATAR) for agent in experiment.agents}
    overrides = {script: parse_overrides(script, flags) for script in sorted(scripts)}
    runs = {}
    for seed in seeds or range(1, experiment.seeds + 1):
        for game in games or experiment.games:
            for agent in experiment.agents:
                script = agent.get("script", MINATAR)
                module = load(script)
                settings = {"game": game, "seed": seed} | agent | overrides[script]
                settings.pop("script", None)
                args = module.tidy(module.Args(**settings))
                # What depends on the machine is left for the machine that will run it to check.
                module.check(replace(args, device="cpu", buffer_size=min(args.buffer_size, args.batch_size)))
                path = root / script / module.run_path(args).name
                runs[path] = PlannedRun(script, settings | {"game": args.game}, args, path)
    return list(runs.values())
