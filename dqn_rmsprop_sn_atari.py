# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "torch>=2.11", "numpy>=2.0", "gymnasium[atari]>=1.2", "ale-py>=0.12.1", "psutil>=6.0",
#     "tyro>=1.0", "tensorboard>=2.20", "tqdm>=4.66", "filelock>=3.16",
# ]
# ///
"""DQN with RMSprop and spectral normalisation (SN) on Atari.

Gogianu et al., "Spectral Normalisation for Deep Reinforcement Learning: an Optimisation Perspective", ICML 2021.
The optimiser and schedule of Mnih et al. (2015), with which the paper finds that SN does little (Appendix C.3).
The defaults are the paper's; the replay takes 7 GB. The same command again resumes a run.

    python dqn_rmsprop_sn_atari.py --game pong                # SN on the hidden linear layer
    python dqn_rmsprop_sn_atari.py --game pong --sn-layers    # plain DQN
"""

import copy
import json
import math
import os
import re
import sys
import time
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal, NamedTuple

import ale_py
import filelock
import numpy as np
import psutil
import torch
import torch.nn.functional as F
import tyro
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

GAMES = sorted(set(ale_py.roms.get_all_rom_ids()) - {"combat", "joust", "maze_craze", "warlords"})  # two-player ROMs


@dataclass
class Args:
    game: str = "breakout"  # any single-player game: space_invaders, SpaceInvaders or ALE/SpaceInvaders-v5
    seed: int = 1  # decides the initial weights and every random stream
    device: str = field(default_factory=lambda: "cuda" if torch.cuda.is_available() else "cpu")  # cpu, cuda or cuda:N
    threads: int = field(default_factory=lambda: min(8, torch.get_num_threads()))  # CPU threads for torch
    run_dir: str | None = None  # the run's folder; None names one under runs/ after the settings

    sn_layers: tuple[int, ...] = (-2,)  # layers to normalise, counted from the output (-1); bare, it turns SN off
    norm_gradient: Literal["linear", "all", "none"] = "linear"  # layers whose gradient also flows through the radius
    lipschitz: float | None = None  # leave a chosen layer alone until its radius passes this value

    total_timesteps: int = 50_000_000  # agent steps to train for; a larger number extends a finished run
    learning_rate: float = 2.5e-4  # the optimiser's step size
    optimizer_eps: float = 0.01  # the epsilon in the optimiser's denominator
    buffer_size: int = 1_000_000  # frames in the replay, 7 kB each
    batch_size: int = 32  # transitions in an update
    gamma: float = 0.99  # the discount
    learning_starts: int = 50_000  # steps of warm-up before the first update
    train_frequency: int = 4  # steps between updates
    target_network_frequency: int = 10_000  # steps between copies to the target network
    start_e: float = 1.0  # chance of a random action during the warm-up
    end_e: float = 0.1  # chance of a random action once exploration is over
    exploration_steps: int = 1_000_000  # the step at which that chance reaches --end-e
    eval_frequency: int = 250_000  # steps between evaluations, and between checkpoints
    eval_steps: int = 125_000  # steps of play in an evaluation; 0 skips it
    eval_e: float = 0.05  # chance of a random action in evaluation
    max_episode_steps: int = 27_000  # steps, of 4 frames each, after which a game is cut short


# ---- Spectral normalisation ----


class SpectralLayer(nn.Module):
    """A layer that computes Ax / ρ + b, where ρ is the largest singular value of its linear map A (Appendix A.1).

    The paper calls ρ the spectral radius: the most that A can stretch a vector. Call `power_iteration()` after each
    optimiser step to follow it, and `power_iteration(200)` after setting the weights. A forward pass changes nothing.
    """

    weight: Tensor
    bias: Any  # a tensor, or None
    v: Tensor  # the unit input that A stretches most
    u: Tensor  # the direction of its output
    radius: Tensor  # ρ = uᵀAv, as of the last power iteration
    linear_map: Callable[..., Tensor]  # x -> Ax, plus a bias if one is given
    adjoint: Callable[..., Tensor]  # y -> Aᵀy

    def __init__(
        self, *args: Any, normalise: bool = True, norm_gradient: bool = True, lipschitz: float | None = None, **kw: Any
    ) -> None:
        super().__init__(*args, **kw)
        self.normalise, self.norm_gradient, self.lipschitz = normalise, norm_gradient, lipschitz

    def start_power_iteration(self, *input_shape: int) -> None:
        self.register_buffer("v", self.weight.new_empty(input_shape).normal_())
        self.register_buffer("u", torch.randn_like(self.linear_map(self.v)))
        self.register_buffer("radius", self.weight.new_zeros(()))
        self.power_iteration(200)

    @torch.no_grad()
    def power_iteration(self, iterations: int = 1) -> Tensor:
        """Move u and v towards A's top singular vectors, and return the new ρ."""
        for _ in range(iterations):
            # A trace of the old vector keeps it alive where all weights are zero.
            v = self.adjoint(self.u).add_(self.v, alpha=1e-12)
            torch.div(v, torch.linalg.vector_norm(v), out=self.v)  # v <- Aᵀu / ‖Aᵀu‖
            u = self.linear_map(self.v).add_(self.u, alpha=1e-12)
            torch.linalg.vector_norm(u, out=self.radius)  # ρ <- ‖Av‖, which is uᵀAv for the new u
            torch.div(u, self.radius, out=self.u)  # u <- Av / ‖Av‖
        return self.radius

    def divisor(self, radius: Tensor) -> Tensor:
        """ρ, or under the relaxation of Appendix B.4, max(1, ρ / λ)."""
        return radius if self.lipschitz is None else (radius / self.lipschitz).clamp(min=1)

    def forward(self, x: Tensor) -> Tensor:
        if not self.normalise:
            return self.linear_map(x, self.bias)
        if x.shape[-self.v.ndim :] != self.v.shape:
            raise ValueError(f"ρ holds for inputs of shape {tuple(self.v.shape)}, not {tuple(x.shape)}")
        if not (self.norm_gradient and torch.is_grad_enabled()):
            return self.linear_map(x / self.divisor(self.radius), self.bias)  # (A / ρ)x + b, with ρ a constant

        # The same, with ρ = uᵀAv recomputed so that the gradient flows through it too.
        if x.ndim != self.v.ndim + 1:  # no batch dimension, or several
            return self.forward(x.reshape(-1, *self.v.shape)).view(x.shape[: -self.v.ndim] + self.u.shape)
        # Equals Ax and Av. With v as one more row of the batch, there is one gradient of A's size, not two.
        ax, av = self.linear_map(torch.cat([x, self.v[None]])).split_with_sizes([x.shape[0], 1])
        y = ax / self.divisor((self.u * av).sum() + 1e-12)
        return y if self.bias is None else y + (self.bias if y.ndim == 2 else self.bias[:, None, None])


class SpectralLinear(SpectralLayer, nn.Linear):
    """`nn.Linear` with SN: A is the weight matrix."""

    def __init__(self, *args: Any, **kw: Any) -> None:
        super().__init__(*args, **kw)
        self.start_power_iteration(self.in_features)

    def linear_map(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return F.linear(x, self.weight, bias)

    def adjoint(self, y: Tensor) -> Tensor:
        return y @ self.weight


class SpectralConv2d(SpectralLayer, nn.Conv2d):
    """`nn.Conv2d` with SN: A is the whole convolution of an image of `input_size`, not the reshaped kernel."""

    def __init__(self, *args: Any, input_size: tuple[int, int], **kw: Any) -> None:
        super().__init__(*args, **kw)
        self.start_power_iteration(self.in_channels, *input_size)

    def linear_map(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return self._conv_forward(x, self.weight, bias)

    def adjoint(self, y: Tensor) -> Tensor:
        # The transposed convolution is the convolution's gradient, which autograd knows for any stride and padding.
        return torch.autograd.functional.vjp(self.linear_map, self.v, y)[1]


# ---- The network ----


def prepare_layers(args: Args, network: nn.Module) -> tuple[list[SpectralLayer], list[SpectralLayer]]:
    """Initialise the weights and turn SN on where `args` says. Returns all layers, and the chosen ones."""
    layers = [module for module in network.modules() if isinstance(module, SpectralLayer)]
    for index, layer in enumerate(layers, start=-len(layers)):
        layer.normalise, layer.lipschitz = index in args.sn_layers, args.lipschitz
        layer.norm_gradient = {"all": True, "linear": isinstance(layer, nn.Linear), "none": False}[args.norm_gradient]
        nn.init.xavier_uniform_(layer.weight)
        nn.init.zeros_(layer.bias)
        layer.power_iteration(200)
    return layers, [layers[index] for index in args.sn_layers]


class LargeLinear(SpectralLinear):
    """Equals `SpectralLinear`. On x86 CPUs, batches go through oneDNN, which on AMD's is twice as fast as MKL."""

    def linear_map(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if x.is_cpu and x.ndim == 2 and len(x) > 1 and torch.backends.mkl.is_available():
            return F.linear(x.to_mkldnn(), self.weight, bias).to_dense()  # type: ignore[attr-defined]
        return F.linear(x, self.weight, bias)


class QNetwork(nn.Module):
    """The network of Mnih et al. (2015): three convolutions, a hidden linear layer (-2) and the output layer (-1)."""

    def __init__(self, args: Args, state_shape: tuple[int, ...], n_actions: int) -> None:
        super().__init__()
        self.n_actions = n_actions
        self.convolutions = nn.Sequential(
            SpectralConv2d(state_shape[0], 32, 8, stride=4, input_size=(84, 84)),
            nn.ReLU(inplace=True),
            SpectralConv2d(32, 64, 4, stride=2, input_size=(20, 20)),
            nn.ReLU(inplace=True),
            SpectralConv2d(64, 64, 3, stride=1, input_size=(9, 9)),
            nn.ReLU(inplace=True),
        )
        self.hidden = nn.Sequential(LargeLinear(7 * 7 * 64, 512), nn.ReLU())
        self.output = SpectralLinear(512, n_actions)
        self.layers, self.chosen = prepare_layers(args, self)

    def features(self, states: Tensor) -> Tensor:
        x = states.contiguous(memory_format=torch.channels_last) / 255  # convolutions are fastest with channels last
        x = self.convolutions(x)  # (batch, 4, 84, 84) -> (batch, 64, 7, 7)
        return self.hidden(x.permute(0, 2, 3, 1).flatten(1))  # in memory order, so nothing is copied

    def forward(self, states: Tensor) -> Tensor:
        return self.output(self.features(states))


# ---- The replay ----


class Batch(NamedTuple):
    states: Tensor
    actions: Tensor
    rewards: Tensor
    next_states: Tensor
    terminals: Tensor  # True where nothing is bootstrapped from the next state


class ReplayBuffer:
    """The transitions in the latest `capacity` frames, sampled uniformly. Each frame is stored once.

    A transition is five frames in a row: the first four are its state, the last four its next state. Its action,
    reward and terminal flag share the fifth frame's slot. A game's first state fills four slots that have no action.
    """

    def __init__(self, capacity: int, state_shape: tuple[int, ...]) -> None:
        self.capacity, self.count = capacity, 0
        frame = np.dtype((np.uint8, state_shape[1:]))
        # Four spare slots keep the state of the oldest transition from being overwritten.
        self.arrays = [np.zeros(capacity + 4, dtype) for dtype in (frame, np.int64, np.float32, bool)]
        self.frames, self.actions, self.rewards, self.terminals = self.arrays

    def add(self, state: np.ndarray, action: int, reward: float, next_state: np.ndarray, terminal: bool) -> None:
        latest = self.frames.take(range(self.count - 4, self.count), axis=0, mode="wrap")
        if self.count == 0 or latest.tobytes() != state.tobytes():  # a new game
            for frame in state:
                self.append(frame, action=-1, reward=0, terminal=False)
        self.append(next_state[-1], action, reward, terminal)

    def append(self, frame: np.ndarray, action: int, reward: float, terminal: bool) -> None:
        for array, value in zip(self.arrays, (frame, action, reward, terminal), strict=True):
            array[self.count % len(array)] = value
        self.count += 1

    def sample(self, size: int, rng: np.random.Generator, device: str) -> Batch:
        slots = np.empty(0, np.int64)
        while len(slots) < size:  # draw again for slots that have no action
            drawn = rng.integers(max(0, self.count - self.capacity), self.count, size - len(slots)) % len(self.frames)
            slots = np.append(slots, drawn[self.actions[drawn] >= 0])
        windows = self.frames.take(slots[:, None] + np.arange(-4, 1), axis=0, mode="wrap")  # (size, 5, 84, 84)
        arrays = windows, self.actions[slots], self.rewards[slots], self.terminals[slots]
        frames, actions, rewards, terminals = (torch.from_numpy(a).to(device, non_blocking=True) for a in arrays)
        return Batch(frames[:, :4], actions, rewards, frames[:, 1:], terminals)


# ---- The environment ----


class Game:
    """Atari as in Appendix C.1. A step is 4 frames; a state is the last 4 steps' screens, 84x84 and grey."""

    side_by_side = 16  # games in an evaluation

    def __init__(self, args: Args, rng: np.random.Generator) -> None:
        self.env = ale_py.AtariVectorEnv(  # one emulator on a thread of its own, with the preprocessing in C++
            args.game,
            num_envs=1,
            noop_max=30,
            repeat_action_probability=0,
            use_fire_reset=False,
            reward_clipping=False,  # `receive` clips the reward, so the score stays whole
            max_num_frames_per_episode=2**31 - 1,  # `receive` also cuts the game: ale-py's cut spoils the last frame
        )
        self.env.reset(seed=int(rng.integers(2**31)))
        self.n_actions, self.max_steps = len(self.env.ale.get_action_set()), args.max_episode_steps
        self.restart()

    def restart(self) -> None:
        states, info = self.env.reset()
        self.state: np.ndarray = states[0]
        self.lives, self.score, self.steps, self.over = info["lives"][0], 0.0, 0, False

    def step(self, action: int) -> tuple[float, bool]:
        """Returns the reward, and whether the bootstrap ends here. It goes on in a game that is only cut short."""
        self.env.send(np.array([action]))
        return self.receive()

    def receive(self) -> tuple[float, bool]:
        [self.state], [reward], [game_over], [truncated], info = self.env.recv()
        lost_life, self.lives = info["lives"][0] < self.lives, info["lives"][0]
        self.score += float(reward)
        self.steps += 1
        self.over = game_over or truncated or self.steps >= self.max_steps
        return min(max(reward, -1), 1), game_over or lost_life  # a lost life ends the bootstrap, but not the game

    @staticmethod
    def step_all(games: list["Game"], actions: list[int]) -> None:
        for game, action in zip(games, actions, strict=True):
            game.env.send(np.array([action]))  # the emulators now run at the same time
        for game in games:
            game.receive()


def exploration(args: Args, step: int) -> float:
    """ε: constant through the warm-up, then a straight line to its end value."""
    progress = (step - args.learning_starts) / max(1, args.exploration_steps - args.learning_starts)
    return args.start_e + min(max(progress, 0), 1) * (args.end_e - args.start_e)


@torch.inference_mode()
def act(network: QNetwork, states: np.ndarray, epsilon: float, rng: np.random.Generator, device: str) -> list[int]:
    """An ε-greedy action for each state. The network runs only if some action is greedy."""
    explores = [rng.random() < epsilon for _ in range(len(states))]
    greedy = [] if all(explores) else network(torch.from_numpy(states).to(device)).argmax(1).tolist()
    return [int(rng.integers(network.n_actions)) if explore else greedy[i] for i, explore in enumerate(explores)]


# ---- The loss and the update ----

Loss = tuple[Tensor, Tensor]  # the loss, and for the log, the batch's Q(s, a)


def td_loss(network: QNetwork, target: QNetwork, batch: Batch, gamma: float) -> Loss:
    """The error of Q(s, a) against r + γ max Q_target(s', ·)."""
    with torch.inference_mode():
        next_values = target(batch.next_states).amax(1).masked_fill(batch.terminals, 0)
    q_values = network(batch.states).gather(1, batch.actions[:, None]).squeeze(1)
    return F.smooth_l1_loss(q_values, batch.rewards + gamma * next_values), q_values


def make_optimizer(args: Args, network: QNetwork) -> torch.optim.Optimizer:
    # PyTorch adds ε outside the square root, as in the paper's runs. Mnih et al. add it inside.
    return torch.optim.RMSprop(network.parameters(), args.learning_rate, 0.95, args.optimizer_eps, centered=True)


def update(args: Args, network: QNetwork, target: QNetwork, optimizer: torch.optim.Optimizer, batch: Batch) -> Loss:
    """One optimiser step, then one power iteration."""
    loss, q_values = td_loss(network, target, batch, args.gamma)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    for layer in network.chosen:
        layer.power_iteration()
    return loss.detach(), q_values.detach()


# ---- Evaluation and probes ----


def evaluate(args: Args, network: QNetwork, rng: np.random.Generator) -> dict[str, float]:
    """Play side by side until the budget is spent, then finish every game: dropping them would favour short ones."""
    games = [Game(args, rng) for _ in range(min(Game.side_by_side, math.ceil(args.eval_steps / 1000)))]
    torch.set_num_threads(max(1, args.threads // 2))  # idle ones spin, on cores that the emulators need
    scores, steps = [], 0
    while games:
        Game.step_all(games, act(network, np.array([game.state for game in games]), args.eval_e, rng, args.device))
        steps += len(games)
        for game in [game for game in games if game.over]:
            scores.append(game.score)
            if steps < args.eval_steps:
                game.restart()
            else:
                games.remove(game)
    torch.set_num_threads(args.threads)
    return {"mean_return": sum(scores) / len(scores), "episodes": len(scores)}


def effective_rank(features: Tensor, share: float = 0.99) -> int:
    """The fewest singular values of Φ that hold `share` of their sum (Appendix C.4)."""
    singular_values = torch.linalg.svdvals(features)  # (states, width) -> descending
    sums_before = singular_values.cumsum(0) - singular_values
    return int((sums_before < share * singular_values.sum()).sum())


def probe(network: QNetwork, states: Tensor) -> dict[str, float]:
    """Each layer's radius (B.5) and the features' rank (C.4)."""
    layers = enumerate(copy.deepcopy(network).layers, start=-len(network.layers))  # a copy: iterating changes u and v
    probes = {f"radius_{index}": layer.power_iteration(200).item() for index, layer in layers}
    probes["effective_rank"] = effective_rank(torch.cat([network.features(x).detach() for x in states.split(128)]))
    return probes


# ---- Training ----


def train(args: Args) -> None:
    torch.set_flush_denormal(True)  # numbers below 1e-38 become 0, because CPUs are very slow with them
    np.empty(32_000_000, np.uint8)  # after freeing this, malloc reuses large blocks and spares the page faults
    args = tidy(args)
    check(args)
    torch.set_num_threads(args.threads)
    torch.manual_seed(args.seed)

    game = Game(args, np.random.default_rng(args.seed))  # only to learn the shapes
    network = QNetwork(args, game.state.shape, game.n_actions).eval()
    network.to(args.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    target = copy.deepcopy(network)
    optimizer = make_optimizer(args, network)
    replay = ReplayBuffer(args.buffer_size, game.state.shape)
    run = RunFolder(args, network, target, optimizer, replay)

    for period in run.periods():
        # A fresh game and fresh random streams, so that a run resumed here goes on as if it had never stopped.
        rng, eval_rng, probe_rng = np.random.default_rng([args.seed, period.start]).spawn(3)
        game = Game(args, rng)
        for step in period:
            state, epsilon = game.state, exploration(args, step)
            [action] = act(network, state[None], epsilon, rng, args.device)
            reward, terminal = game.step(action)
            replay.add(state, action, reward, game.state, terminal)
            if game.over:
                run.games.append((step, game.score, game.steps))
                game.restart()

            if step > args.learning_starts and step % args.train_frequency == 0:
                batch = replay.sample(args.batch_size, rng, args.device)
                run.updates.append(update(args, network, target, optimizer, batch))
            if step % args.target_network_frequency == 0:
                target.load_state_dict(network.state_dict())  # the weights, and u, v and ρ with them
            if step % 1000 == 0 or step == period[-1]:
                run.log_progress(step, epsilon)

        if args.eval_steps:
            states = replay.sample(2048, probe_rng, args.device).states
            run.log_evaluation(evaluate(args, network, eval_rng) | probe(network, states))
        run.save()


# ---- Plumbing: the checks and the run folder. The method ends here. ----

SCRIPT = "dqn_rmsprop_sn_atari"
LIBRARIES = ["torch", "numpy", "ale-py"]
FORMAT = 1  # of the run folder
Rule = tuple[str, Callable[[Any], bool], str]  # settings, a test of each, and that test in words


def own_rules(args: Args) -> list[Rule]:
    frames = psutil.virtual_memory().available // (84 * 84)
    return [
        ("sn_layers", lambda layers: all(-5 <= index <= -1 for index in layers), "from -5 to -1"),
        ("buffer_size", lambda n: n <= frames, f"at most {frames}, the frames that fit in the free memory"),
    ]


def check(args: Args) -> None:
    devices = ["cpu"] + ["cuda"] * torch.cuda.is_available() + [f"cuda:{i}" for i in range(torch.cuda.device_count())]
    rules: list[Rule] = [
        ("game", lambda game: game in GAMES, f"one of {', '.join(GAMES)}"),
        ("device", lambda device: device in devices, f"one that this machine has ({', '.join(devices)})"),
        ("seed", lambda n: 0 <= n < 2**32, "from 0 to 2^32 - 1"),
        ("threads total_timesteps batch_size train_frequency", lambda n: n >= 1, "at least 1"),
        ("target_network_frequency eval_frequency max_episode_steps", lambda n: n >= 1, "at least 1"),
        ("learning_starts exploration_steps eval_steps", lambda n: n >= 0, "at least 0"),
        ("gamma start_e end_e eval_e", lambda x: 0 <= x <= 1, "from 0 to 1"),
        ("learning_rate optimizer_eps lipschitz", lambda x: x is None or 0 < x < math.inf, "a finite number above 0"),
        ("buffer_size", lambda n: n >= args.batch_size, "at least --batch-size"),
    ]
    for names, holds, requirement in rules + own_rules(args):
        for name in names.split():
            if not holds(getattr(args, name)):
                sys.exit(f"--{name.replace('_', '-')} must be {requirement}, not {getattr(args, name)}")


def tidy(args: Args) -> Args:
    """One spelling for each run: "SpaceInvaders-v0" is space_invaders, and layers -3 -2 -2 are -2 -3."""
    letters = re.sub(r"^(ale|minatar)/|(noframeskip|deterministic)?-v\d$|[\W_]", "", args.game.lower())
    game = next((game for game in GAMES if game.replace("_", "") == letters), args.game)
    return replace(args, game=game, device=args.device.lower(), sn_layers=tuple(sorted(set(args.sn_layers))[::-1]))


def identity(settings: dict[str, Any]) -> list[str]:
    """The settings that make a run what it is, each written like `sn-layers=-2,-3`."""
    names = [name for name in settings if name not in ("total_timesteps", "device", "threads", "run_dir")]
    values = [str(settings[name]).strip("[(,)]").replace(" ", "") or "none" for name in names]
    return [f"{name.replace('_', '-')}={value}" for name, value in zip(names, values, strict=True)]


def run_path(args: Args) -> Path:
    defaults = identity(vars(Args(game=args.game, seed=args.seed)))
    name = "__".join([args.game, *(setting for setting in identity(vars(args)) if setting not in defaults)])
    if len(name) > 230:  # file systems allow 255 characters
        name = f"{name[:220]}-{zlib.crc32(name.encode()):08x}"
    return Path(args.run_dir or f"runs/{SCRIPT}/{name}__seed{args.seed}").expanduser()


class RunFolder:
    """A run's logs, results and checkpoint. `step` is the last one that was logged."""

    def __init__(self, args: Args, network: QNetwork, target: QNetwork, optimizer: Any, replay: ReplayBuffer) -> None:
        self.args, self.path, self.replay, self.step = args, run_path(args), replay, 0
        self.parts = {"network": network, "target": target, "optimizer": optimizer}
        self.rows: list[dict[str, float]] = []
        self.games: list[tuple[int, float, int]] = []  # (step, return, length); these two lists wait for the next log
        self.updates: list[Loss] = []

    def periods(self) -> Iterator[range]:
        """Lock the folder and resume from it, then yield the steps of each period that is left."""
        total, length = self.args.total_timesteps, self.args.eval_frequency
        self.path.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(self.path / ".lock", timeout=0):
            if (reached := self.read_config()) >= total:
                print(f"{self.path} has already reached step {reached:,}. A larger --total-timesteps extends it.")
                return
            if (self.path / "checkpoint.pt").exists():
                self.load()
            elif reached:
                sys.exit(f"{self.path} cannot go on: its checkpoint.pt was deleted. Choose another --run-dir.")
            self.write_config()
            print(f"{self.path}: from step {self.step:,} to {total:,}", flush=True)
            with (
                SummaryWriter(self.path, purge_step=self.step + 1) as self.writer,  # hides what a killed run logged
                tqdm(total=total, initial=self.step, unit="step", disable=None) as self.bar,
            ):
                while self.step < total:
                    self.clock = time.perf_counter()
                    yield range(self.step + 1, min(total, (self.step // length + 1) * length) + 1)

    def log_progress(self, step: int, epsilon: float) -> None:
        for end, score, length in self.games:
            self.writer.add_scalar("charts/episodic_return", score, end)
            self.writer.add_scalar("charts/episodic_length", length, end)
        if self.games:
            self.bar.set_postfix({"ε": epsilon, "return": np.mean(self.games, axis=0)[1]}, refresh=False)
        if self.updates:
            loss, q_values = (torch.stack(column).mean().item() for column in zip(*self.updates, strict=True))
            if not math.isfinite(loss + nn.utils.get_total_norm(self.parts["network"].parameters()).item()):
                sys.exit(f"The loss or the weights are not finite at step {step:,}. Try a lower --learning-rate.")
            self.writer.add_scalar("losses/td_loss", loss, step)
            self.writer.add_scalar("losses/q_values", q_values, step)
        self.writer.add_scalar("charts/epsilon", epsilon, step)
        self.writer.add_scalar("charts/SPS", (step - self.step) / (time.perf_counter() - self.clock), step)
        self.bar.update(step - self.step)
        self.games, self.updates, self.step, self.clock = [], [], step, time.perf_counter()

    def log_evaluation(self, row: dict[str, float]) -> None:
        self.rows.append({"step": self.step} | row)
        for name, value in row.items():
            tag = {"mean_return": "eval/episodic_return", "episodes": "eval/episodes"}.get(name, f"probes/{name}")
            self.writer.add_scalar(tag, value, self.step)
        with tqdm.external_write_mode():
            print(f"step {self.step:,}: mean return {row['mean_return']:.2f} over {row['episodes']} games", flush=True)

    def save(self) -> None:
        self.writer.flush()
        table = [self.rows[0] if self.rows else ["step", "mean_return", "episodes"], *map(dict.values, self.rows)]
        self.write("results.csv", "".join(",".join(map(str, line)) + "\n" for line in table))
        self.write("model.pt", {name: tensor.cpu() for name, tensor in self.parts["network"].state_dict().items()})
        # Views of the filled part of the replay, in pieces, so that `load` can free each as soon as it is copied.
        replay = [list(map(torch.from_numpy, np.array_split(a[: self.replay.count], 16))) for a in self.replay.arrays]
        checkpoint = {"step": self.step, "rows": self.rows, "replay": replay, "replay_count": self.replay.count}
        self.write("checkpoint.pt", checkpoint | {name: part.state_dict() for name, part in self.parts.items()})
        self.write_config()  # its step says that all of the above is there

    def load(self) -> None:
        try:
            checkpoint = torch.load(self.path / "checkpoint.pt", map_location="cpu", weights_only=True)
        except Exception as error:  # torch raises many kinds
            sys.exit(f"{self.path / 'checkpoint.pt'} is damaged: {error}")
        self.step, self.rows, self.replay.count = checkpoint["step"], checkpoint["rows"], checkpoint["replay_count"]
        for name, part in self.parts.items():
            part.load_state_dict(checkpoint[name])
        for array, pieces in zip(self.replay.arrays, checkpoint["replay"], strict=True):
            for place in np.array_split(array[: self.replay.count], len(pieces)):
                place[:] = pieces.pop(0).numpy()

    def read_config(self) -> int:
        """The step that this run has reached. Refuses a folder that holds anything else."""
        if not any((self.path / name).exists() for name in ("config.json", "results.csv", "model.pt", "checkpoint.pt")):
            return 0
        try:
            config = json.loads((self.path / "config.json").read_text(encoding="utf-8-sig"))
        except (FileNotFoundError, ValueError):
            config = {}
        if (config.get("script"), config.get("format")) != (SCRIPT, FORMAT):
            sys.exit(f"{self.path} holds no run of {SCRIPT} in format {FORMAT}. Choose another --run-dir.")
        if others := [setting for setting in identity(config["settings"]) if setting not in identity(vars(self.args))]:
            sys.exit(f"{self.path} holds a run with --{' --'.join(others)}. Choose another --run-dir.")
        return config["step"]

    def write_config(self) -> None:
        config = {"script": SCRIPT, "format": FORMAT, "step": self.step, "settings": vars(self.args)}
        config["versions"] = {name: version(name) for name in LIBRARIES}
        self.write("config.json", json.dumps(config, indent=2, default=str) + "\n")

    def write(self, name: str, content: str | dict[str, Any]) -> None:
        """Replace a file in one go, so that a crash leaves the old one or the new one."""
        temporary = self.path / f"{name}.tmp"
        try:
            with temporary.open("wb") as file:
                file.write(content.encode()) if isinstance(content, str) else torch.save(content, file)
                file.flush()
                os.fsync(file.fileno())
        except (OSError, RuntimeError) as error:
            temporary.unlink(missing_ok=True)
            sys.exit(f"Could not write {self.path / name}: {error.__context__ or error}")
        temporary.replace(self.path / name)


if __name__ == "__main__":
    try:
        train(tyro.cli(Args, description=__doc__))
    except filelock.Timeout as error:
        sys.exit(f"Another process is training in {Path(error.lock_file).parent}. Choose another --run-dir.")
    except OSError as error:
        sys.exit(f"Cannot write to the run's folder (--run-dir): {error}")
    except MemoryError as error:
        sys.exit(f"--buffer-size is too large for this machine: {error}")
    except KeyboardInterrupt:
        print("Stopped. The same command resumes from the last checkpoint.", file=sys.stderr)
        sys.exit(130)
