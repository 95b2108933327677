import copy
import csv
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import c51_sn_atari as c51
import dqn_adam_sn_atari as adam
import dqn_rmsprop_sn_atari as rmsprop
import dqn_sn_minatar as minatar
import spectral_schedulers_minatar as schedulers
from tools.scripts import load_copy

ROOT = Path(__file__).parent.parent
ATARI = [adam, rmsprop, c51]
SCRIPTS = [minatar, schedulers, *ATARI]

needs_signals = pytest.mark.skipif(os.name == "nt", reason="Windows cannot send SIGINT or SIGHUP to another process")
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

EVERY_LAYER = {"sn_layers": [-1, -2, -3], "norm_gradient": "all", "lipschitz": 1.0}
PARTS = {  # settings that reach every optional part of each script
    minatar: [
        {},
        EVERY_LAYER | {"optimizer": "rmsprop"},
        {"batch_norm": True, "optimizer": "sgd"},
        *({"gradient_penalty": of} for of in ("sum", "each", "max")),
    ],
    schedulers: [{"scheduler": name, "sn_layers": [-2, -3]} for name in ("div-out", "div-grad", "mul-eps", "sn")],
    adam: [EVERY_LAYER],
    rmsprop: [{}],
    c51: [{}],
}


def each_script(scripts=SCRIPTS):
    return pytest.mark.parametrize("script", scripts, ids=lambda script: script.SCRIPT)


def toy(script, **settings):
    """The settings of a run of two periods that takes a second or two."""
    common = {"device": "cpu", "threads": 1, "max_episode_steps": 25, "eval_steps": 30, "run_dir": "run"}
    common |= {"total_timesteps": 80, "eval_frequency": 40, "learning_starts": 16, "exploration_steps": 60}
    common |= {"buffer_size": 50, "batch_size": 4, "target_network_frequency": 30}
    return common | ({} if "atari" in script.ORIGIN else {"conv_width": 4, "fc_width": 16}) | settings


def train(script, **settings):
    args = script.Args(**toy(script, **settings))
    # TensorBoard orders event files by the second in their names. Unlike a new process, a test can restart within it.
    for events in script.run_path(args).glob("events.out.tfevents.*"):
        time.sleep(max(0, int(events.name.split(".")[3]) + 1.01 - time.time()))
    script.train(args)
    return script.run_path(args)


def start(*arguments, **options):
    """`python ARGUMENTS`, in a process that can import the project."""
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "env": env} | options
    if os.name != "nt":  # a background job inherits an ignored SIGINT
        options.setdefault("preexec_fn", lambda: signal.signal(signal.SIGINT, signal.default_int_handler))
    return subprocess.Popen([sys.executable, *map(str, arguments)], **options)


def wait_until(condition, process):
    while not condition():
        assert process.poll() is None, process.communicate()
        time.sleep(0.01)


def edited(name, *replacements, script=minatar):
    """A copy of a script as a user would save it, imported."""
    text = Path(script.__file__).read_text(encoding="utf-8")
    for old, new in replacements:
        assert text.count(old) == 1, old
        text = text.replace(old, new)
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(text, encoding="utf-8")
    load_copy.cache_clear()
    return load_copy(Path(name).absolute())


def build(script, **settings):
    """Args, network, target and optimiser for Breakout's shapes. The target's weights are other ones."""
    args = script.Args(**toy(script, **settings))
    shapes = ((4, 84, 84), 4) if script in ATARI else ((10, 10, 4), 6)
    network, target = (script.QNetwork(args, *shapes).to(memory_format=torch.channels_last) for _ in range(2))
    network.train(not settings.get("batch_norm"))
    return args, network, target, script.make_optimizer(args, network)


def update(script, args, network, target, optimizer, batch):
    """As `train` does it."""
    result = script.backpropagate(args, network, target, optimizer, batch)
    script.scheduled_step(args, network, optimizer) if script is schedulers else optimizer.step()
    return result


def play(game, action):
    """One transition. A game that is over starts again first."""
    if game.over:
        game.restart()
    state = game.state
    reward, terminal = game.step(action)
    return state, action, reward, game.state, terminal


def add(replay, transition, game):
    replay.add(*transition, **({"new_game": game.steps == 1} if hasattr(replay, "frames") else {}))


def learnable(module):
    return [parameter for parameter in module.parameters() if parameter.requires_grad]


@torch.no_grad()
def operator_norm(layer, shape=None):
    """Of the layer as it acts, bias aside: from an SVD of the explicit matrix."""
    shape = shape or layer.v.shape
    unit_vectors = torch.eye(int(np.prod(shape)), dtype=layer.weight.dtype).view(-1, *shape)
    return torch.linalg.svdvals((layer(unit_vectors) - layer(0 * unit_vectors)).flatten(1).float())[0].item()


def real_batch(script, size=8, steps=200):
    rng = np.random.default_rng(0)
    game = script.Game(script.Args(), rng)
    replay = script.ReplayBuffer(steps, game.state)
    for action in rng.integers(game.n_actions, size=steps):
        add(replay, play(game, action), game)
    batch = replay.sample(size, rng, "cpu")
    # Random play seldom scores or ends, and a loss must be tested on both.
    return batch._replace(rewards=torch.arange(size) % 3 / 2, terminals=torch.arange(size) % 4 == 1)


def state_of(module):
    return copy.deepcopy(module.state_dict())


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def weights(folder):
    return torch.load(Path(folder, "model.pt"), weights_only=True)


def rows(folder):
    lines = Path(folder, "results.csv").read_text().splitlines()
    return [{name: float(value) for name, value in row.items()} for row in csv.DictReader(lines)]


def curves(folder):
    """What TensorBoard shows: for each tag, (step, value) pairs."""
    events = EventAccumulator(str(folder), size_guidance={"scalars": 0}).Reload()
    return {tag: [(event.step, event.value) for event in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.name != ".lock"}
