"""One table with a row for each run, labelled by what varies between the runs.

A run's settings have two parts. Its method (which script, layers, scheduler or regulariser) is a line in a figure, and
its setup (all the rest) is a panel. Runs with both labels in common differ only in game and seed, and are averaged.
"""

from collections.abc import Iterable
from typing import Any

import pandas as pd

from tools.report.runs import Run
from tools.report.scores import reference
from tools.scripts import ADAM, C51, MINATAR, NETWORK, RMSPROP, SCHEDULERS, Settings, as_flags

SETUP = (
    *(*NETWORK, "n_atoms", "v_min", "v_max", "total_timesteps", "learning_rate", "optimizer_eps", "buffer_size"),
    *("batch_size", "gamma", "learning_starts", "train_frequency", "target_network_frequency", "start_e", "end_e"),
    *("exploration_steps", "eval_frequency", "eval_steps", "eval_e", "max_episode_steps", "optimizer"),
)
NAMED = ("sn_layers", "scheduler", "batch_norm", "gradient_penalty", "lipschitz")  # `method` has words for these
NEITHER = ("game", "seed", "device", "threads", "run_dir", "force_resume")
FAMILIES = {MINATAR: "MinAtar DQN", SCHEDULERS: "MinAtar DQN", ADAM: "DQN-Adam", RMSPROP: "DQN-RMSprop", C51: "C51"}
SCHEDULER_NAMES = {None: "SN", "sn": "scheduler SN", "div-out": "divOut", "div-grad": "divGrad", "mul-eps": "mulEps"}
UNSAID = {"norm_gradient": "linear", "penalty_coef": 0.01}


def layers(settings: Settings) -> str:
    return f"[{','.join(map(str, settings.get('sn_layers') or ()))}]"


def pair(name: str, value: Any) -> str:
    return f"{name.replace('_', '-')}={value}"


def method(run: Any, without: str = "") -> str:
    """Like "baseline", "SN[-2] λ=2" or "my_dqn SN[-2] tilt=0.9". A flag that a copy has added is part of it."""
    own = {name: value for name, value in run.settings.items() if name not in (*SETUP, *NEITHER, without)}
    scheduler = own.get("scheduler")
    words = []
    if own.get("sn_layers") or scheduler:
        words.append(f"{SCHEDULER_NAMES.get(scheduler, scheduler)}{layers(own)}")
    if own.get("batch_norm"):
        words.append("batch norm")
    if own.get("gradient_penalty"):
        words.append(f"penalty {own['gradient_penalty']} {own.pop('penalty_coef', '')}".strip())
    words = words or ["baseline"]
    if own.get("lipschitz"):
        words.append(f"λ={own['lipschitz']}".removesuffix(".0"))
    words += [pair(name, x) for name, x in own.items() if name not in NAMED and (name, x) not in UNSAID.items()]
    return " ".join(words if run.script == run.origin else [run.script, *words])


def setups(runs: pd.DataFrame, without: Iterable[str] = ()) -> pd.Series:
    """Equal for two runs only if they differ in nothing but method, game, seed and the settings in `without`."""
    labels = [
        ", ".join([family, *(pair(name, value) for name, value in varied.items() if name not in without)])
        for family, varied in zip(runs.family, runs.varied, strict=True)
    ]
    return pd.Series(labels, runs.index)


def setting(runs: pd.DataFrame, name: str) -> pd.Series:
    return runs.settings.map(lambda settings: settings.get(name))


def varying(runs: pd.DataFrame, names: Iterable[str]) -> list[str]:
    return [name for name in names if len({settings.get(name) for settings in runs.settings}) > 1]


def tabulate(found: list[Run]) -> pd.DataFrame:
    """Sorted by setup, and within one with the baseline first."""
    runs = pd.DataFrame([vars(run) for run in found])
    implied = {"optimizer": "adam"}  # the schedulers have no such flag
    runs["settings"] = [implied | run.settings if run.origin == SCHEDULERS else run.settings for run in found]
    runs["family"] = [FAMILIES.get(origin, origin) for origin in runs.origin]
    runs["game"] = setting(runs, "game")
    runs["seed"] = setting(runs, "seed")
    runs["layers"] = runs.settings.map(layers)
    runs["method"] = [method(run) for run in runs.itertuples()]
    names = {family: varying(own, SETUP) for family, own in runs.groupby("family")}
    runs["varied"] = [{name: run.settings.get(name) for name in names[run.family]} for run in runs.itertuples()]
    runs["setup"] = setups(runs)
    runs["best"] = [results["mean_return"].max() for results in runs.results]
    runs["last"] = [results["mean_return"][-1] for results in runs.results]
    runs[["low", "high"]] = [reference(run.origin, run.game) for run in runs.itertuples()]

    def order(run: Any) -> tuple:
        values = [(0, x) if isinstance(x, int | float) else (1, str(x)) for x in run.varied.values()]
        rest = [run.script != run.origin, run.method != "baseline", len(run.layers), run.layers, len(run.method)]
        return run.family, values, rest, run.method, run.game, run.seed

    return runs.loc[[run.Index for run in sorted(runs.itertuples(), key=order)]]


def with_controls(runs: pd.DataFrame) -> pd.DataFrame:
    """For comparing methods. A baseline that is alone in its setup has nothing to be compared with there, so it moves
    to the setups that differ from its own only in ε, under a name like "baseline, ε × 10".
    """
    rest = setups(runs, without=["optimizer_eps"])
    alone = (runs.method == "baseline").groupby(runs.setup).transform("all")
    parts = [runs[~alone]]
    for host in runs[~alone & rest.isin(rest[alone])].drop_duplicates("setup").itertuples():
        controls = runs[alone & (rest == rest[host.Index])]
        ratios = setting(controls, "optimizer_eps") / host.settings["optimizer_eps"]
        parts.append(controls.assign(setup=host.setup, method=ratios.map("baseline, ε × {:g}".format)))
    return pd.concat(parts, ignore_index=True)


def count(numbers: Iterable[int], noun: str) -> str:
    """Like "1 seed", "10 seeds" or "2-3 seeds"."""
    ordered = sorted(numbers)
    span = ordered[0] if ordered[0] == ordered[-1] else f"{ordered[0]}-{ordered[-1]}"
    return f"{span} {noun}" if span == 1 else f"{span} {noun}s"


def shared_settings(runs: pd.DataFrame) -> list[str]:
    lines = []
    for family, own in runs.groupby("family"):
        first = own.iloc[0]
        shared = {name: x for name, x in first.settings.items() if name in SETUP and name not in first.varied}
        lines.append(f"All {family} runs have {' '.join(as_flags(shared))}.")
    return lines


def mixed_code(runs: pd.DataFrame) -> list[str]:
    prints = runs.fingerprint.fillna("none").map(str).groupby([runs.setup, runs.method], sort=False).unique()
    return [
        f"The runs of {setup}, {name} were made by different code, with the fingerprints {', '.join(own)}."
        for (setup, name), own in prints.items()
        if len(own) > 1
    ]


def gaps(runs: pd.DataFrame) -> list[str]:
    """The runs that would give each setup and method every game and seed that another of its family has."""
    lines = []
    for _, family in runs.groupby("family"):
        pairs = pd.Series(list(zip(family.game, family.seed, strict=True)), family.index)
        everything = set(pairs)
        for (setup, name), own in pairs.groupby([family.setup, family.method], sort=False):
            lines += [f"{setup}, {name}: {game}, seed {seed}" for game, seed in sorted(everything - set(own))]
    return lines
