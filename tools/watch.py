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

from tools.report.runs import read_config
from tools.scripts import SCRIPTS, build, is_atari, load, load_copy

PALETTE = bytes([16, 16, 24]) + bytes(colormaps["tab10"](range(10), bytes=True)[:, :3].flat)  # empty, then channels


@dataclass
class Options:
    run: tyro.conf.Positional[Path]  # a run folder
    out: Path | None = None  # None is agent.gif in the run folder
    seed: int = 1  # of the game
    steps: int = 1000  # stop here if the game goes on longer
    script: Path | None = None  # your copy of a script, if the run is one of its


def minatar_picture(state: np.ndarray) -> Image.Image:
    """A colour for each channel. Where several are set, the last one shows."""
    image = Image.fromarray(((state != 0) * np.arange(1, state.shape[2] + 1)).max(2).astype(np.uint8))
    image.putpalette(PALETTE)
    return image.resize((240, 240), Image.Resampling.NEAREST)


def atari_picture(state: np.ndarray) -> Image.Image:
    return Image.fromarray(state[-1]).resize((252, 336), Image.Resampling.NEAREST)  # upright, like the real screen


def watch(options: Options) -> None:
    folder = options.run.expanduser()
    out = (options.out or folder / "agent.gif").expanduser()
    if not 0 <= options.seed < 2**32 or options.steps < 1 or out.suffix.lower() != ".gif":
        sys.exit("--seed must be from 0 to 2^32 - 1, --steps at least 1, and --out must end in .gif.")
    try:
        run = read_config(folder)
        weights = torch.load(folder / "model.pt", map_location="cpu", weights_only=True)
    except (ValueError, OSError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
        sys.exit(f"{folder} holds no trained agent: {error}")
    if not options.script and run.script not in SCRIPTS:  # a folder never decides which file is imported
        sys.exit(f"{folder} is a run of {run.script}.py. Give that file with --script.")

    script = load_copy(options.script.expanduser().absolute()) if options.script else load(run.script)
    try:
        args = script.Args(**run.settings)
        game, network = build(script, replace(args, seed=options.seed, max_episode_steps=options.steps))
        network.load_state_dict(weights)
    except (TypeError, RuntimeError, ImportError) as error:
        sys.exit(f"{folder} does not fit {script.SCRIPT}.py. Give the file that made it with --script. {error}")
    if game.state.ndim != 3:
        sys.exit(f"Only images can be shown, and this game's states have the shape {game.state.shape}.")

    picture = atari_picture if is_atari(script.ORIGIN) else minatar_picture
    rng = np.random.default_rng(options.seed).spawn(1)[0]
    frames = [picture(game.state)]
    while not game.over:
        [action] = script.act(network, game.state[None], args.eval_e, rng, "cpu")
        game.step(action)
        frames.append(picture(game.state))
    out.parent.mkdir(parents=True, exist_ok=True)
    frames[0].save(out, save_all=True, append_images=frames[1:], duration=70, loop=0)
    print(f"{out}: scored {game.score:g} in {game.steps} steps")


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    try:
        watch(tyro.cli(Options, description=__doc__))
    except OSError as error:
        sys.exit(f"Could not write the GIF: {error}")
