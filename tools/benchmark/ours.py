"""Our contestants. They time the scripts' own `train` and `evaluate`, with a counter around one call."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tools.benchmark.cases import Case, Lap
from tools.scripts import build, is_atari, load


def play_into(script: Any, args: Any, replay: Any, steps: int) -> None:
    rng = np.random.default_rng(0)
    game = script.Game(args, rng)
    for action in rng.integers(game.n_actions, size=steps):
        state = game.state
        reward, terminal = game.step(action)
        new_game = [game.steps == 1] if is_atari(script.ORIGIN) else []
        replay.add(state, action, reward, game.state, terminal, *new_game)
        if game.over:
            game.restart()


def training(case: Case, lap: Lap, folder: Path) -> None:
    script, args = load(case.script), replace(case.args(), run_dir=str(folder))
    exploration, empty_replay = script.exploration, script.ReplayBuffer

    def counted(args: Any, step: int) -> float:
        if step > 1 and step % case.steps == 1:
            lap(case.steps)
        return exploration(args, step)

    def full_replay(capacity: int, state: np.ndarray) -> Any:
        """A thousand steps of real play, repeated."""
        replay = empty_replay(capacity, state)
        play_into(script, args, replay, 1000)
        for array in replay.arrays:
            for start in range(1000, capacity, 1000):
                array[start : start + 1000] = array[:1000]
        replay.count = capacity
        return replay

    script.exploration, script.ReplayBuffer = counted, full_replay if case.full_replay else empty_replay
    script.train(args)


def evaluation(case: Case, lap: Lap, folder: Path) -> None:
    script, args = load(case.script), case.args()
    torch.set_flush_denormal(True)
    torch.set_num_threads(args.threads)
    torch.manual_seed(args.seed)
    network = build(script, args)[1].to(args.device, memory_format=torch.channels_last)
    act, rng, batch_sizes = script.act, np.random.default_rng(0), []

    def counted(network: Any, states: np.ndarray, *rest: Any) -> list[int]:
        batch_sizes.append(len(states))
        return act(network, states, *rest)

    script.act, budget = counted, 100  # the first lap only warms up
    while True:
        script.evaluate(replace(args, eval_steps=budget), network, rng)
        lap(sum(batch_sizes))
        batch_sizes.clear()
        budget = args.eval_steps
