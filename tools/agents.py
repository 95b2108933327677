"""Group runs into agents, and name the agents by what varies between them.

An agent is the runs whose settings differ only in game and seed. Its settings have two parts: the method (which layers,
scheduler or regulariser), which is a line in a figure, and the setup (all the rest), which is a panel.
"""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any, TypeVar

import numpy as np

from tools.runs import Run
from tools.scores import normalise, reference
from tools.scripts import ADAM, C51, MINATAR, RMSPROP, SCHEDULERS, Settings, as_flags, is_atari, load

METHOD = ("sn_layers", "norm_gradient", "lipschitz", "scheduler", "batch_norm", "gradient_penalty", "penalty_coef")
NETWORK = ("conv_layers", "conv_width", "fc_width")
NOT_THE_AGENT = ("game", "seed", "device", "threads", "run_dir")
FAMILIES = {MINATAR: "MinAtar DQN", SCHEDULERS: "MinAtar DQN", ADAM: "DQN-Adam", RMSPROP: "DQN-RMSprop", C51: "C51"}
SCHEDULER_NAMES = {None: "SN", "sn": "scheduler SN", "div-out": "divOut", "div-grad": "divGrad", "mul-eps": "mulEps"}

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)


def group(items: Iterable[T], by: Callable[[T], K]) -> dict[K, list[T]]:
    groups: dict[K, list[T]] = {}
    for item in items:
        groups.setdefault(by(item), []).append(item)
    return groups


@dataclass(eq=False)
class Agent:
    script: str
    settings: Settings
    games: dict[str, list[Run]]
    varying: tuple[str, ...] = ()  # the setup's settings that differ among the agents of this family

    def __getitem__(self, setting: str) -> Any:
        return self.settings.get(setting)

    @property
    def family(self) -> str:
        return FAMILIES[self.script]

    @property
    def layers(self) -> str:
        return f"[{','.join(map(str, self['sn_layers']))}]"

    @cached_property
    def method(self) -> str:
        coef = self["penalty_coef"]
        idle = coef not in (None, load(MINATAR).Args.penalty_coef) and not self["gradient_penalty"]  # but another run
        words = [SCHEDULER_NAMES[self["scheduler"]] + self.layers] if self["sn_layers"] or self["scheduler"] else []
        words += ["batch norm"] if self["batch_norm"] else []
        words += [f"penalty {self['gradient_penalty']} {coef:g}"] if self["gradient_penalty"] else []
        words = words or ["baseline"]
        words += [f"λ={self['lipschitz']:g}"] if self["lipschitz"] else []
        words += [f"penalty-coef={coef:g}"] if idle else []
        words += [f"norm-gradient={self['norm_gradient']}"] if self["norm_gradient"] != "linear" else []
        return " ".join(words)

    def setup(self, without: tuple[str, ...] = ()) -> str:
        """Equal for two agents only if they differ in nothing but their method and the settings in `without`."""
        shown = [name for name in self.varying if name not in without]
        return ", ".join([self.family, *(f"{name.replace('_', '-')}={self[name]}" for name in shown)])

    @property
    def scored_games(self) -> list[str]:
        """Those with reference scores, which Freeway on MinAtar lacks."""
        return [game for game in self.games if game in reference(self.script)]

    def on(self, games: Iterable[str]) -> "Agent":
        return replace(self, games={game: self.games[game] for game in games if game in self.games})

    def scores(self, game: str, which: str) -> np.ndarray:
        """Each seed's "best" or "last" evaluation."""
        returns = [run.results["mean_return"] for run in self.games[game]]
        return np.array([column.max() if which == "best" else column[-1] for column in returns])

    def normalised(self, which: str) -> list[np.ndarray]:
        return [normalise(self.script, game, self.scores(game, which)) for game in self.scored_games]

    @cached_property
    def score(self) -> float:
        """The mean over games of the best normalised score."""
        return float(np.mean([game.mean() for game in self.normalised("best")])) if self.scored_games else -np.inf

    def curves(self, games: list[str], column: str) -> tuple[np.ndarray, list[np.ndarray]]:
        """The steps at which every run was evaluated, and for each game an array of (steps, seeds)."""
        steps = reduce(np.intersect1d, [run.results["step"] for game in games for run in self.games[game]])
        return steps, [
            np.stack([run.results[column][np.isin(run.results["step"], steps)] for run in self.games[game]], axis=1)
            for game in games
        ]

    def has(self, column: str) -> bool:
        return all(column in run.results for runs in self.games.values() for run in runs)


def find_agents(runs: list[Run]) -> list[Agent]:
    def settings(run: Run) -> tuple[tuple[str, Any], ...]:
        return tuple(item for item in vars(run.args).items() if item[0] not in NOT_THE_AGENT)

    agents = []
    for (script, items), own_runs in group(runs, lambda run: (run.script, settings(run))).items():
        implied = {} if is_atari(script) else {"optimizer": load(MINATAR).Args.optimizer}  # the schedulers have no flag
        games = group(sorted(own_runs, key=lambda run: (run.args.game, run.args.seed)), lambda run: run.args.game)
        agents.append(Agent(script, implied | dict(items), games))
    for family in group(agents, lambda agent: agent.family).values():
        names = dict.fromkeys(name for agent in family for name in agent.settings if name not in METHOD)
        varying = tuple(name for name in names if len({agent[name] for agent in family}) > 1)
        for agent in family:
            agent.varying = varying
    return sorted(agents, key=order)


def order(agent: Agent) -> tuple[Any, ...]:
    """By setup, and within one the baseline first."""
    method = agent.method != "baseline", len(agent["sn_layers"]), agent.layers, agent["lipschitz"] or 0, agent.method
    return agent.family, [agent[name] for name in agent.varying], method


def count(numbers: Iterable[int], noun: str) -> str:
    """Like "1 seed", "10 seeds" or "2-3 seeds"."""
    low, *_, high = sorted(2 * list(numbers))
    return f"{low if low == high else f'{low}-{high}'} {noun}{'s' * (high != 1)}"


def shared_settings(agents: list[Agent]) -> list[str]:
    """For each family, the settings in which all of its agents depart from the defaults."""
    lines = []
    for name, family in group(agents, lambda agent: agent.family).items():
        first = family[0]
        shared = {key: value for key, value in first.settings.items() if key not in METHOD + first.varying}
        changed = {key: value for key, value in shared.items() if value != getattr(load(first.script).Args, key, value)}
        lines += [f"All {name} runs have `{' '.join(as_flags(changed))}`."] if changed else []
    return lines


def gaps(agents: list[Agent]) -> list[str]:
    """The runs that would give each agent every game and seed that some agent of its family has."""
    lines = []
    for family in group(agents, lambda agent: agent.family).values():
        have = [{(game, run.args.seed) for game, runs in agent.games.items() for run in runs} for agent in family]
        everything = set().union(*have)
        for agent, own in zip(family, have, strict=True):
            lines += [
                f"{agent.setup()}, {agent.method}: {game}, seed {seed}" for game, seed in sorted(everything - own)
            ]
    return lines
