"""The benchmark's rows."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from tools.scripts import ADAM, C51, MINATAR, RMSPROP, SCHEDULERS, Settings, is_atari, load

type Lap = Callable[[int], None]  # a contestant calls it with the steps just done, and it returns at its next turn


@dataclass(frozen=True)
class Case:
    name: str
    script: str
    task: Literal["training", "evaluation", "period", "first step", "report"] = "training"
    settings: Settings = field(default_factory=dict)
    full_replay: bool = False
    device: str = "cpu"

    @property
    def steps(self) -> int:
        """Training steps in a lap."""
        if self.task == "period":
            return 1000 if is_atari(self.script) else 5000
        return 120 if is_atari(self.script) else 1000

    def args(self) -> Any:
        """The script's defaults, but learning from the start, at ε = 0.01: nearly every step runs the network."""
        args = load(self.script).Args(start_e=0.01, end_e=0.01, eval_e=0.01, learning_starts=32, device=self.device)
        args = replace(args, threads=2 if is_atari(self.script) else 1, max_episode_steps=1000)
        if self.task == "period":  # a shorter period, with training and evaluation in the paper's proportion
            eval_steps = self.steps * args.eval_steps // args.eval_frequency
            args = replace(args, eval_frequency=self.steps, eval_steps=eval_steps, max_episode_steps=250)
            args = replace(args, buffer_size=min(args.buffer_size, 10 * self.steps))
        elif self.task == "evaluation":
            args = replace(args, eval_steps=16_000 if is_atari(self.script) else 64_000)
        else:
            args = replace(args, eval_frequency=10**9, eval_steps=0)
        return replace(args, **self.settings)

    def own_dqn(self) -> Case | None:
        """The rival where the peer lacks the algorithm."""
        if self.script in (SCHEDULERS, C51) or "gradient_penalty" in self.settings:
            return replace(self, script=ADAM if self.script == C51 else MINATAR, settings={})
        return None


OTHER_GAMES = ["asterix", "freeway", "seaquest", "space_invaders"]
SMALLEST = {"conv_layers": 1, "conv_width": 8, "fc_width": 32}
LARGEST = {"conv_layers": 3, "conv_width": 32, "fc_width": 256}
PENALTIES = {of: {"sn_layers": (), "gradient_penalty": of} for of in ("sum", "each", "max")}

CASES = [
    Case("MinAtar", MINATAR),
    *(Case(f"MinAtar {game}", MINATAR, settings={"game": game}) for game in OTHER_GAMES),
    Case("MinAtar smallest network", MINATAR, settings=SMALLEST),
    Case("MinAtar largest network", MINATAR, settings=LARGEST),
    Case("MinAtar no SN", MINATAR, settings={"sn_layers": ()}),
    Case("MinAtar SN[-2,-3]", MINATAR, settings={"sn_layers": (-2, -3)}),
    Case("MinAtar 2 threads", MINATAR, settings={"threads": 2}),
    Case("MinAtar RMSprop", MINATAR, settings={"optimizer": "rmsprop"}),
    Case("MinAtar batch norm", MINATAR, settings={"sn_layers": (), "batch_norm": True}),
    *(Case(f"MinAtar penalty {of}", MINATAR, settings=settings) for of, settings in PENALTIES.items()),
    Case("MinAtar full replay", MINATAR, full_replay=True),
    *(Case(f"MinAtar {s}", SCHEDULERS, settings={"scheduler": s}) for s in ("div-out", "div-grad", "mul-eps")),
    Case("MinAtar", MINATAR, "evaluation"),
    *(Case(f"MinAtar {game}", MINATAR, "evaluation", {"game": game}) for game in OTHER_GAMES),
    Case("MinAtar smallest network", MINATAR, "evaluation", SMALLEST),
    Case("MinAtar largest network", MINATAR, "evaluation", LARGEST),
    Case("MinAtar", MINATAR, "period"),
    Case("MinAtar", MINATAR, "first step"),
    Case("Atari Adam", ADAM),
    Case("Atari Adam no SN", ADAM, settings={"sn_layers": ()}),
    Case("Atari Adam SN[-2,-3,-4,-5]", ADAM, settings={"sn_layers": (-2, -3, -4, -5)}),
    Case("Atari Adam 1 thread", ADAM, settings={"threads": 1}),
    Case("Atari Adam full replay", ADAM, full_replay=True),
    Case("Atari RMSprop", RMSPROP),
    Case("Atari C51", C51),
    Case("Atari Adam", ADAM, "evaluation"),
    Case("Atari Adam", ADAM, "period"),
    Case("Atari Adam", ADAM, "first step"),
    Case("800 runs of 50 evaluations", MINATAR, "report", {"setups": 10, "evaluations": 50}),
    Case("80 runs of 500 evaluations", MINATAR, "report", {"setups": 1, "evaluations": 500}),
]
