"""From an experiment's name and the user's flags to the runs that it needs."""

import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import tyro

from tools.experiments import EXPERIMENTS, Experiment, cross
from tools.scripts import MINATAR, Settings, as_flags, load, load_copy


@dataclass(kw_only=True)
class Selection:
    """The flags that narrow or widen an experiment. The sweep and the report take the same ones."""

    games: tuple[str, ...] = ()  # in place of the experiment's
    seeds: tuple[int, ...] = ()  # in place of the experiment's
    script: Path | None = None  # your copy of a script, in place of the one that it was copied from
    grid: tuple[str, ...] = ()  # script flags to cross the experiment with, like learning-rate=1e-4,1e-3


@dataclass
class PlannedRun:
    script: Any  # the module
    settings: Settings  # those that the experiment or the user gave; the machine that runs it decides the others
    args: Any  # the script's `Args`, with all of them
    path: Path

    def arguments(self) -> list[str]:
        """What follows `python`."""
        file = Path(self.script.__file__)
        if file.parent == Path.cwd() and not file.name.startswith("-"):
            file = Path(file.name)
        return [str(file), *as_flags(self.settings | {"run_dir": self.path})]

    def command(self) -> str:
        return shlex.join(["python", *self.arguments()])


def find_experiment(name: str) -> Experiment:
    def plain(text: str) -> str:
        return text.lower().replace("_", "-")

    matches = [name] if name in EXPERIMENTS else [known for known in EXPERIMENTS if plain(known) == plain(name)]
    if len(matches) != 1:
        sys.exit(f"There is no experiment {name!r}. Choose from {', '.join(EXPERIMENTS)}.")
    return EXPERIMENTS[matches[0]]


def parse_flags(script: Any, flags: Sequence[str]) -> Settings:
    """The settings that `flags` name, read by the script's own parser."""
    names = {flag[2:].split("=")[0].replace("-", "_") for flag in flags if flag.startswith("--")}
    if names & {"game", "seed", "run_dir"}:
        sys.exit("Each run has its own --game, --seed and --run-dir. Use --games, --seeds and --root.")
    args = tyro.cli(script.Args, args=flags, prog=f"{script.SCRIPT}.py")
    return {name: value for name, value in vars(args).items() if name in names or f"no_{name}" in names}


def parse_axis(script: Any, word: str) -> list[Settings]:
    """`gamma=0.9,0.99` as [{"gamma": 0.9}, {"gamma": 0.99}]."""
    flag, _, values = word.partition("=")
    name = flag.strip().lower().replace("-", "_")
    texts = [text.strip() for text in values.split(",") if text.strip()]
    defaults = vars(script.Args())
    if name not in defaults or not texts:
        sys.exit(f"--grid takes FLAG=VALUE,VALUE with a flag of {script.SCRIPT}.py and no spaces, not {word!r}.")

    def typed(text: str) -> Any:
        if isinstance(defaults[name], bool):
            if text.lower() not in ("true", "false"):
                sys.exit(f"--grid {flag} takes true and false, not {text!r}.")
            return text.lower() == "true"
        if isinstance(defaults[name], tuple):
            return () if text.lower() == "none" else text.split()
        return "None" if text.lower() == "none" and defaults[name] is None else text

    return [parse_flags(script, as_flags({name: typed(text)})) for text in texts]


def variations(script: Any, flags: Sequence[str], grid: Sequence[str]) -> list[Settings]:
    axes = [[parse_flags(script, flags)], *(parse_axis(script, word) for word in grid)]
    names = [name for axis in axes for name in axis[0]]
    for name in names:
        if names.count(name) > 1:
            sys.exit(f"--grid names {name.replace('_', '-')}, which is given elsewhere too.")
    return cross(*axes)


def plan(name: str, selection: Selection, flags: Sequence[str], root: Path) -> list[PlannedRun]:
    """Each run once, seed by seed, so that a sweep stopped early has compared whole seeds."""
    experiment = find_experiment(name)
    scripts = {origin: load(origin) for origin in {agent.get("script", MINATAR) for agent in experiment.agents}}
    if selection.script:
        copy = load_copy(selection.script.expanduser().absolute())
        if copy.ORIGIN not in scripts:
            sys.exit(f"--script is a copy of {copy.ORIGIN}.py, which {name} does not run.")
        scripts[copy.ORIGIN] = copy
    varied = {origin: variations(script, flags, selection.grid) for origin, script in scripts.items()}

    runs = {}
    seeds = [{"seed": seed} for seed in selection.seeds or range(1, experiment.seeds + 1)]
    games = [{"game": game} for game in selection.games or experiment.games]
    for agent in cross(seeds, games, experiment.agents):
        origin = agent.pop("script", MINATAR)
        script = scripts[origin]
        for settings in cross([agent], varied[origin]):
            if unknown := settings.keys() - script.Args.__dataclass_fields__.keys():
                sys.exit(f"{name} sets {', '.join(sorted(unknown))}, which {script.SCRIPT}.py does not have.")
            args = script.tidy(script.Args(**settings))
            # What depends on the machine is left for the machine that will run it to check.
            script.check(replace(args, device="cpu", buffer_size=min(args.buffer_size, 1)))
            path = root / script.SCRIPT / script.run_path(args).name
            runs[path] = PlannedRun(script, settings | {"game": args.game}, args, path)
    return list(runs.values())
