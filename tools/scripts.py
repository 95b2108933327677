"""The five scripts by name, a user's copy by its file, and their settings as command lines."""

import importlib
import importlib.util
import sys
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

MINATAR = "dqn_sn_minatar"
SCHEDULERS = "spectral_schedulers_minatar"
ADAM = "dqn_adam_sn_atari"
RMSPROP = "dqn_rmsprop_sn_atari"
C51 = "c51_sn_atari"
SCRIPTS = [MINATAR, SCHEDULERS, ADAM, RMSPROP, C51]
NETWORK = ("conv_layers", "conv_width", "fc_width")

type Settings = dict[str, Any]


def load(script: str) -> Any:
    """One of the five as a module. All define the same names."""
    return importlib.import_module(script)


@cache
def load_copy(file: Path) -> Any:
    """A user's copy as a module, from the absolute path of its file."""
    spec = importlib.util.spec_from_file_location(f"copy_of_{file.stem}".replace(".", "_"), file)
    if not (file.is_file() and spec and spec.loader):
        sys.exit(f"--script must be a Python file, which {file} is not.")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(file.parent))  # it may import its neighbours, as it can when it is run
    spec.loader.exec_module(module)
    if getattr(module, "ORIGIN", None) not in SCRIPTS:
        sys.exit(f"--script must be a copy of one of the five scripts, but {file} has no ORIGIN that names one.")
    return module


def is_atari(script: str) -> bool:
    return script in (ADAM, RMSPROP, C51)


def build(script: Any, args: Any) -> tuple[Any, Any]:
    """A game, and an untrained network for it in eval mode, on the CPU."""
    game = script.Game(args, np.random.default_rng(args.seed))
    return game, script.QNetwork(args, game.state.shape, game.n_actions).eval()


def as_flags(settings: Settings) -> list[str]:
    flags = []
    for name, value in settings.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            flags += [f"--{flag}" if value else f"--no-{flag}"]
        elif isinstance(value, tuple | list):
            flags += [f"--{flag}", *map(str, value)]
        elif str(value).startswith("-"):
            flags += [f"--{flag}={value}"]
        else:
            flags += [f"--{flag}", str(value)]
    return flags
