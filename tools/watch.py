"""A GIF of a run's latest network playing one game, as the agent sees it.

python -m tools.watch runs/dqn_sn_minatar/breakout__seed1
"""

import pickle
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
import tyro
from matplotlib import colormaps
from PIL import Image

from tools.runs import read_run
from tools.scripts import is_atari, load

PALETTE = bytes([16, 16, 24]) + bytes(colormaps["tab10"](range(10), bytes=True)[:, :3].flat)  # empty, then channels


@dataclass
class Options:
    run: tyro.conf.Positional[Path]  # a run folder
    out: Path | None = None  # None is agent.gif in the run folder
    seed: int = 1  # of the game
    steps: int = 1000  # stop here if the game goes on longer


def minatar_picture(state: np.ndarray) -> Image.Image:
    """A colour for each channel. Where several are set, the last one shows."""
    image = Image.fromarray((state * np.arange(1, state.shape[2] + 1)).max(2).astype(np.uint8))
    image.putpalette(PALETTE)
    return image.resize((240, 240), Image.Resampling.NEAREST)


def atari_picture(state: np.ndarray) -> Image.Image:
    return Image.fromarray(state[-1]).resize((252, 336), Image.Resampling.NEAREST)  # upright, like the real screen


def watch(options: Options) -> None:
    folder = options.run.expanduser()
    out = (options.out or folder / "agent.gif").expanduser()
    if options.seed < 0 or options.steps < 1 or out.suffix.lower() != ".gif":
        sys.exit("--seed must be at least 0, --steps at least 1, and --out must end in .gif.")
    try:
        run = read_run(folder)
        weights = torch.load(folder / "model.pt", weights_only=True)
    except (ValueError, OSError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
        sys.exit(f"{folder} holds no trained agent: {error}")

    script, rng = load(run.script), np.random.default_rng(options.seed)
    game = script.Game(replace(run.args, max_episode_steps=options.steps), rng)
    network = script.QNetwork(run.args, game.state.shape, game.n_actions).eval()
    network.load_state_dict(weights)
    picture = atari_picture if is_atari(run.script) else minatar_picture
    frames = [picture(game.state)]
    while not game.over:
        [action] = script.act(network, game.state[None], run.args.eval_e, rng, "cpu")
        game.step(action)
        frames.append(picture(game.state))
    out.parent.mkdir(parents=True, exist_ok=True)
    frames[0].save(out, save_all=True, append_images=frames[1:], duration=70, loop=0)
    print(f"{out}: scored {game.score:g} in {game.steps} steps")


if __name__ == "__main__":
    try:
        watch(tyro.cli(Options, description=__doc__))
    except OSError as error:
        sys.exit(f"Could not write the GIF: {error}")
