"""Our contestants. They time the scripts' own `train`, `evaluate` and `update`, with a counter around one call."""

import copy
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tools.scripts import load
from tools.speed.cases import Case, Lap

PRODUCTS = ["mm", "addmm", "mv", "mkldnn_linear", "mkldnn_linear_backward", "convolution", "convolution_backward"]
PRODUCTS += ["linear", "conv2d"]  # the target network's: in inference mode, they are seen before they become the above


def play_into(script: Any, args: Any, replay: Any, steps: int) -> None:
    rng = np.random.default_rng(0)
    game = script.Game(args, rng)
    for action in rng.integers(game.n_actions, size=steps):
        state = game.state
        reward, terminal = game.step(action)
        replay.add(state, action, reward, game.state, terminal)
        if game.over:
            game.restart()


def make_network(script: Any, args: Any) -> tuple[Any, tuple[int, ...]]:
    torch.set_flush_denormal(True)
    torch.set_num_threads(args.threads)
    torch.manual_seed(args.seed)
    game = script.Game(args, np.random.default_rng(0))
    network = script.QNetwork(args, game.state.shape, game.n_actions).eval().to(memory_format=torch.channels_last)
    return network, game.state.shape


def training(case: Case, lap: Lap, folder: Path) -> None:
    script, args = load(case.script), replace(case.args(), run_dir=str(folder))
    exploration, empty_replay = script.exploration, script.ReplayBuffer

    def counted(args: Any, step: int) -> float:
        if step > 1 and step % case.steps == 1:
            lap(case.steps)
        return exploration(args, step)

    def full_replay(capacity: int, state_shape: tuple[int, ...]) -> Any:
        """A thousand steps of real play, repeated."""
        replay = empty_replay(capacity, state_shape)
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
    network, _ = make_network(script, args)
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


class Products(TorchDispatchMode):
    """Records each matrix product and convolution, with its arguments."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[Any, Any]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket.__name__ in PRODUCTS:
            self.calls.append((func, args))
        return func(*args, **(kwargs or {}))


def products_of_an_update(case: Case) -> list[tuple[Any, Any]]:
    script, args = load(case.script), case.args()
    network, state_shape = make_network(script, args)
    replay = script.ReplayBuffer(100, state_shape)
    play_into(script, args, replay, 100)
    batch = replay.sample(args.batch_size, np.random.default_rng(0), "cpu")
    target, optimizer = copy.deepcopy(network), script.make_optimizer(args, network)
    with Products() as products:
        script.update(args, network, target, optimizer, batch)
    return products.calls


def limit(case: Case, lap: Lap, folder: Path) -> None:
    """Only the matrix products and convolutions of an update: no acting, game, replay, optimiser or Python."""
    args, products = case.args(), products_of_an_update(case)
    updates = case.steps // args.train_frequency // 3  # a shorter lap is enough
    with torch.no_grad():
        while True:
            for _ in range(updates):
                for func, arguments in products:
                    func(*arguments)
            lap(updates * args.train_frequency)
