"""The five scripts by name, and their settings as command lines."""

import importlib
from typing import Any

MINATAR = "dqn_sn_minatar"
SCHEDULERS = "spectral_schedulers_minatar"
ADAM = "dqn_adam_sn_atari"
RMSPROP = "dqn_rmsprop_sn_atari"
C51 = "c51_sn_atari"
SCRIPTS = [MINATAR, SCHEDULERS, ADAM, RMSPROP, C51]

Settings = dict[str, Any]


def load(script: str) -> Any:
    """The script as a module. All five define the same names."""
    return importlib.import_module(script)


def is_atari(script: str) -> bool:
    return script in (ADAM, RMSPROP, C51)


def as_flags(settings: Settings) -> list[str]:
    flags = []
    for name, value in settings.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            flags += [f"--{flag}" if value else f"--no-{flag}"]
        elif isinstance(value, tuple):
            flags += [f"--{flag}", *map(str, value)]
        elif str(value).startswith("-"):
            flags += [f"--{flag}={value}"]
        else:
            flags += [f"--{flag}", str(value)]
    return flags
