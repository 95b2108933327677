"""The paper's experiments as data. An agent is a dict: a script's settings, and under "script" its name.

To add an experiment, add an entry to EXPERIMENTS. Settings that an agent leaves out keep the script's defaults.
"""

import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

from tools.report.references import MINATAR_GAMES, TABLE_8_GAMES
from tools.scripts import ADAM, C51, RMSPROP, SCHEDULERS, Settings


class Experiment(NamedTuple):
    agents: list[Settings]  # the script is dqn_sn_minatar unless an agent names another
    games: list[str] = MINATAR_GAMES
    seeds: int = 10


def each(**axes: Iterable[Any]) -> list[Settings]:
    """Every combination of the given values."""
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def cross(*lists: list[Settings]) -> list[Settings]:
    """Every way to merge one dict from each list."""
    return [{name: value for part in parts for name, value in part.items()} for parts in itertools.product(*lists)]


def networks(*sizes: tuple[int, int, int]) -> list[Settings]:
    return [dict(zip(("conv_layers", "conv_width", "fc_width"), size, strict=True)) for size in sizes]


def geometric(first: float, per_decade: int, count: int) -> list[float]:
    return [float(f"{first * 10 ** (i / per_decade):.3g}") for i in range(count)]


BASELINE = each(sn_layers=[()])
SN = each(sn_layers=[(-2,)])
MUL_EPS = each(script=[SCHEDULERS], scheduler=["mul-eps"])
SHORT = each(total_timesteps=[500_000], eval_frequency=[25_000], eval_steps=[10_000])
TWO_MILLION = each(total_timesteps=[2_000_000])
WIDTHS = [(8, 32), (16, 64), (24, 128), (32, 256)]
ONE_CONVOLUTION = networks((1, 24, 128), (1, 32, 256))
TWO_CONVOLUTIONS = networks((2, 24, 128), (2, 32, 256))
FOUR_NETWORKS = ONE_CONVOLUTION + TWO_CONVOLUTIONS  # Table 6
SN_AND_SCHEDULERS = [{}, *each(script=[SCHEDULERS], scheduler=["div-out", "div-grad", "mul-eps"])]
ATARI_LAYERS = [(), (-2,), (-3,), (-4,)]

CAPACITY = Experiment(
    cross(networks(*[(1, *width) for width in WIDTHS]), each(sn_layers=[(), (-2,), (-3,), (-2, -3)]))
    + cross(
        networks(*[(depth, *width) for depth in (2, 3) for width in WIDTHS]),
        each(sn_layers=[(), (-2,), (-3,), (-4,), (-2, -3), (-3, -4), (-2, -3, -4)]),
    )
)

EXPERIMENTS = {
    "headline": Experiment(BASELINE + SN),
    "lab": Experiment(  # B.1 in minutes: docs/lab.md
        cross(each(learning_rate=[2.5e-4, 1e-3]), BASELINE + SN, SHORT), games=["asterix"], seeds=3
    ),
    "lab-scheduler": Experiment(  # the lab's pair at the larger rate, and mulEps beside it
        cross(each(learning_rate=[1e-3]), BASELINE + SN + MUL_EPS, SHORT), games=["asterix"], seeds=3
    ),
    "headline-schedulers": Experiment(BASELINE + SN_AND_SCHEDULERS, seeds=3),  # B.6 on the default network
    "asterix-rates": Experiment(  # B.1 on one game
        cross(each(learning_rate=[1e-4, 2.5e-4, 1e-3, 2.15e-3]), BASELINE + SN, TWO_MILLION), games=["asterix"], seeds=3
    ),
    "asterix-rivals": Experiment(  # B.4 on one game, and our control with a constant ε ten times as large
        cross(
            BASELINE
            + SN
            + each(sn_layers=[()], batch_norm=[True])
            + each(sn_layers=[()], gradient_penalty=["max"], penalty_coef=[0.01])
            + each(sn_layers=[()], optimizer_eps=[3.125e-3]),
            TWO_MILLION,
        ),
        games=["asterix"],
        seeds=3,
    ),
    "asterix-all-hidden": Experiment(  # B.6 on one game, where SN can fail
        cross(
            each(conv_layers=[2]),
            BASELINE
            + each(sn_layers=[(-2, -3, -4)])
            + each(sn_layers=[(-2, -3, -4)], script=[SCHEDULERS], scheduler=["div-out", "mul-eps"]),
            TWO_MILLION,
        ),
        games=["asterix"],
        seeds=3,
    ),
    "norm-gradient": Experiment(  # A.1
        each(script=[ADAM], norm_gradient=["linear", "none"]),
        games=["pong", "breakout", "seaquest", "space_invaders"],
        seeds=3,
    ),
    "optimisers": Experiment(  # B.1
        cross(
            networks((1, 24, 128), (2, 24, 128), (3, 24, 128), (4, 24, 128), (2, 32, 256), (3, 32, 256)),
            each(sn_layers=[(), (-2,), (-2, -3)]),
            each(optimizer=["adam"], learning_rate=geometric(1e-5, 3, 8), optimizer_eps=geometric(1e-4, 2, 5))
            + each(optimizer=["rmsprop"], learning_rate=geometric(1e-5, 3, 7), optimizer_eps=geometric(1e-4, 2, 6))
            + each(optimizer=["sgd"], learning_rate=geometric(1e-5, 3, 7)),
        ),
        seeds=2,
    ),
    "capacity": CAPACITY,  # B.2
    "smoothness": CAPACITY,  # B.3 looks at the same runs
    "regularisers": Experiment(  # B.4
        cross(
            networks((1, 16, 64), (3, 16, 64), (1, 24, 128), (3, 24, 128), (1, 32, 256), (3, 32, 256)),
            BASELINE
            + SN
            + each(sn_layers=[()], batch_norm=[True])
            + each(sn_layers=[()], gradient_penalty=["sum", "each", "max"], penalty_coef=[0.001, 0.01, 0.1]),
        )
    ),
    "lipschitz": Experiment(  # B.4
        cross(
            networks((1, 16, 128)),
            BASELINE
            + each(sn_layers=[(-1,), (-2,), (-3,), (-1, -2), (-2, -3), (-1, -2, -3)], lipschitz=[1.0, 2.0, 10.0]),
        )
    ),
    "long": Experiment(  # B.5
        cross(FOUR_NETWORKS, each(sn_layers=[(), (-2,), (-3,), (-2, -3)], total_timesteps=[15_000_000]))
    ),
    "schedulers": Experiment(  # B.6
        cross(FOUR_NETWORKS, BASELINE, [{}, *each(optimizer_eps=[3.125e-3, 3.125e-2])])
        + cross(FOUR_NETWORKS, each(sn_layers=[(-2,), (-2, -3)]), SN_AND_SCHEDULERS)
        + cross(TWO_CONVOLUTIONS, each(sn_layers=[(-2, -3, -4)]), SN_AND_SCHEDULERS)
    ),
    "atari": Experiment(  # C.2 and C.3
        each(script=[ADAM, C51], sn_layers=ATARI_LAYERS) + each(script=[RMSPROP], sn_layers=[(), (-2,)]),
        games=TABLE_8_GAMES,
        seeds=1,
    ),
    "rank": Experiment(  # C.4
        each(script=[C51], sn_layers=ATARI_LAYERS),
        games=[
            *("alien", "beam_rider", "breakout", "centipede", "enduro"),
            *("hero", "kung_fu_master", "ms_pacman", "qbert", "space_invaders"),
        ],
        seeds=1,
    ),
}
