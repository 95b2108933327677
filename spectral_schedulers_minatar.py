# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "torch>=2.11", "numpy>=2.0", "minatar>=1.0.15",
#     "tyro>=1.0", "tensorboard>=2.20", "tqdm>=4.66", "filelock>=3.16",
# ]
# ///
"""Spectral schedulers on MinAtar: the effect of spectral normalisation (SN), with no layer normalised.

Gogianu et al., "Spectral Normalisation for Deep Reinforcement Learning: an Optimisation Perspective", ICML 2021.
Appendix B.6. Let ρ_S be the product of the chosen layers' spectral radii. Up to the biases, SN divides the output by
ρ_S (divOut). That divides the gradients by ρ_S (divGrad), which for Adam is the same as multiplying its ε by ρ_S
(mulEps). Look for the three in `QNetwork.forward` and `update`. The same command again resumes a run.

    python spectral_schedulers_minatar.py --game space_invaders --scheduler mul-eps --sn-layers -2 -3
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
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal, NamedTuple

import filelock
import minatar
import numpy as np
import torch
import torch.nn.functional as F
import tyro
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

GAMES = ["asterix", "breakout", "freeway", "seaquest", "space_invaders"]


@dataclass
class Args:
    game: str = "breakout"  # asterix, breakout, freeway, seaquest or space_invaders
    seed: int = 1  # decides the initial weights and every random stream
    device: str = "cpu"  # cpu, cuda or cuda:N
    threads: int = 1  # CPU threads for torch
    run_dir: str | None = None  # the run's folder; None names one under runs/ after the settings

    scheduler: Literal["div-out", "div-grad", "mul-eps", "sn"] = "div-out"  # what the radii are used for
    sn_layers: tuple[int, ...] = (-2,)  # the set S of layers, counted from the output (-1); bare, it is empty
    norm_gradient: Literal["linear", "all", "none"] = "linear"  # with sn, where gradients flow through the radius
    lipschitz: float | None = None  # leave a chosen layer alone until its radius passes this value
    conv_layers: int = 1  # number of 3x3 convolutions, 1 to 4
    conv_width: int = 24  # channels of each convolution
    fc_width: int = 128  # units of the hidden linear layer

    total_timesteps: int = 5_000_000  # agent steps to train for; a larger number extends a finished run
    learning_rate: float = 2.5e-4  # the optimiser's step size
    optimizer_eps: float = 3.125e-4  # the epsilon in the optimiser's denominator
    buffer_size: int = 100_000  # transitions in the replay
    batch_size: int = 32  # transitions in an update
    gamma: float = 0.99  # the discount
    learning_starts: int = 5_000  # steps of warm-up before the first update
    train_frequency: int = 4  # steps between updates
    target_network_frequency: int = 4_000  # steps between copies to the target network
    start_e: float = 1.0  # chance of a random action during the warm-up
    end_e: float = 0.01  # chance of a random action once exploration is over
    exploration_steps: int = 250_000  # the step at which that chance reaches --end-e
    eval_frequency: int = 100_000  # steps between evaluations, and between checkpoints
    eval_steps: int = 125_000  # steps of play in an evaluation; 0 skips it
    eval_e: float = 0.001  # chance of a random action in evaluation
    max_episode_steps: int = 27_000  # steps after which a game is cut short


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


class QNetwork(nn.Module):
    """Convolutions, a hidden linear layer (layer -2), and one output for each action (layer -1)."""

    def __init__(self, args: Args, state_shape: tuple[int, ...], n_actions: int) -> None:
        super().__init__()
        self.n_actions = n_actions
        size, _, channels = state_shape
        self.convolutions = nn.Sequential()
        for _ in range(args.conv_layers):
            self.convolutions.append(SpectralConv2d(channels, args.conv_width, 3, input_size=(size, size)))
            self.convolutions.append(nn.ReLU())
            size, channels = size - 2, args.conv_width
        self.hidden = nn.Sequential(SpectralLinear(size * size * channels, args.fc_width), nn.ReLU())
        self.output = SpectralLinear(args.fc_width, n_actions)
        self.layers, self.chosen = prepare_layers(args, self)
        self.scheduler = args.scheduler
        for layer in self.chosen:
            layer.normalise = args.scheduler == "sn"  # a scheduler follows ρ, but leaves the layer as it is

    def radius_product(self) -> Tensor | float:
        """ρ_S = ∏ ρᵢ over the chosen layers, or 1 if there are none. It is a constant for autograd."""
        return math.prod(layer.divisor(layer.radius) for layer in self.chosen)

    def features(self, states: Tensor) -> Tensor:
        # The channels stay last in memory, where convolutions are fastest, so neither permute copies anything.
        x = self.convolutions(states.float().permute(0, 3, 1, 2))  # (batch, 10, 10, channels) -> (batch, width, h, w)
        return self.hidden(x.permute(0, 2, 3, 1).flatten(1))

    def forward(self, states: Tensor) -> Tensor:
        q_values = self.output(self.features(states))
        if self.scheduler == "div-out":
            return q_values / self.radius_product()  # divOut: Q(s, ·) / ρ_S
        return q_values


# ---- The replay ----


class Batch(NamedTuple):
    states: Tensor
    actions: Tensor
    rewards: Tensor
    next_states: Tensor
    terminals: Tensor  # True where nothing is bootstrapped from the next state


class ReplayBuffer:
    """The latest `capacity` transitions, sampled uniformly."""

    def __init__(self, capacity: int, state_shape: tuple[int, ...]) -> None:
        self.capacity, self.count = capacity, 0
        state = np.dtype((bool, state_shape))
        self.arrays = [np.zeros(capacity, dtype) for dtype in (state, np.int64, np.float32, state, bool)]

    def add(self, state: np.ndarray, action: int, reward: float, next_state: np.ndarray, terminal: bool) -> None:
        for array, value in zip(self.arrays, (state, action, reward, next_state, terminal), strict=True):
            array[self.count % self.capacity] = value
        self.count += 1

    def sample(self, size: int, rng: np.random.Generator, device: str) -> Batch:
        slots = (rng.random(size) * min(self.count, self.capacity)).astype(int)  # uniform, like a slower rng.integers
        return Batch(*(torch.from_numpy(a.take(slots, 0)).to(device, non_blocking=True) for a in self.arrays))


# ---- The environment ----


class Game:
    """MinAtar with all six actions, sticky actions (0.1), rising difficulty and a step limit."""

    side_by_side = 32  # games in an evaluation

    def __init__(self, args: Args, rng: np.random.Generator) -> None:
        self.env = minatar.Environment(args.game, sticky_action_prob=0.1, difficulty_ramping=True)
        self.env.seed(rng.integers(2**31))
        self.n_actions, self.max_steps = self.env.num_actions(), args.max_episode_steps
        self.restart()

    def restart(self) -> None:
        self.env.reset()
        self.state, self.score, self.steps, self.over = self.env.state(), 0.0, 0, False

    def step(self, action: int) -> tuple[float, bool]:
        """Returns the reward, and whether the bootstrap ends here. It goes on in a game that is only cut short."""
        reward, terminal = self.env.act(action)
        self.state = self.env.state()
        self.score += float(reward)
        self.steps += 1
        self.over = terminal or self.steps >= self.max_steps
        return reward, terminal

    @staticmethod
    def step_all(games: list["Game"], actions: list[int]) -> None:
        for game, action in zip(games, actions, strict=True):
            game.step(action)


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
    return F.mse_loss(q_values, batch.rewards + gamma * next_values), q_values


def gradient_norms(network: QNetwork, states: Tensor, of: str) -> Tensor:
    """‖∂q/∂s‖₂ at each state s, where q is `each` Q-value, their `sum` or their `max`. Shape: (qs, states)."""
    states = states.float().detach().requires_grad_()
    q_values = network(states)
    outputs = {"each": q_values.unbind(1), "sum": [q_values.sum(1)], "max": [q_values.max(1).values]}[of]
    gradients = [torch.autograd.grad(q.sum(), states, create_graph=True)[0] for q in outputs]
    return torch.linalg.vector_norm(torch.stack(gradients).flatten(2), dim=2)


def make_optimizer(args: Args, network: QNetwork) -> torch.optim.Optimizer:
    return torch.optim.Adam(network.parameters(), args.learning_rate, eps=args.optimizer_eps, fused=True)


@torch.no_grad()
def optimizer_step(optimizer: torch.optim.Optimizer) -> None:
    """Equals `optimizer.step()`. Adam's kernel is called directly: the Python around it takes a tenth of an update."""
    if type(optimizer) is not torch.optim.Adam or not optimizer.state:
        optimizer.step()
        return
    [group] = optimizer.param_groups
    m, v, t = ([optimizer.state[p][name] for p in group["params"]] for name in ("exp_avg", "exp_avg_sq", "step"))
    settings = {name: group[name] for name in ("lr", "eps", "weight_decay", "amsgrad", "maximize")}
    settings["beta1"], settings["beta2"] = group["betas"]
    torch._foreach_add_(t, 1)
    torch._fused_adam_(group["params"], [p.grad for p in group["params"]], m, v, [], t, **settings)


def update(args: Args, network: QNetwork, target: QNetwork, optimizer: torch.optim.Optimizer, batch: Batch) -> Loss:
    """One optimiser step, then one power iteration."""
    loss, q_values = td_loss(network, target, batch, args.gamma)
    for parameter in optimizer.param_groups[0]["params"]:
        parameter.grad = None  # equals optimizer.zero_grad(), without its bookkeeping
    if args.scheduler == "div-grad":
        (loss / network.radius_product()).backward()  # divGrad: Adam sees ∇L / ρ_S
    else:
        loss.backward()
    if args.scheduler == "mul-eps":  # mulEps: θ <- θ - η m̂ / (√v̂ + ρ_S ε)
        optimizer.param_groups[0]["eps"] = args.optimizer_eps * float(network.radius_product())
    optimizer_step(optimizer)
    for layer in network.chosen:
        layer.power_iteration()
    return loss.detach(), q_values.detach()


# ---- Evaluation and probes ----


def evaluate(args: Args, network: QNetwork, rng: np.random.Generator) -> dict[str, float]:
    """Play side by side until the budget is spent, then finish every game: dropping them would favour short ones."""
    games = [Game(args, rng) for _ in range(min(Game.side_by_side, math.ceil(args.eval_steps / 1000)))]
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
    return {"mean_return": sum(scores) / len(scores), "episodes": len(scores)}


def effective_rank(features: Tensor, share: float = 0.99) -> int:
    """The fewest singular values of Φ that hold `share` of their sum (Appendix C.4)."""
    singular_values = torch.linalg.svdvals(features)  # (states, width) -> descending
    sums_before = singular_values.cumsum(0) - singular_values
    return int((sums_before < share * singular_values.sum()).sum())


def probe(network: QNetwork, states: Tensor) -> dict[str, float]:
    """Each layer's radius (B.5), the features' rank (C.4), and the steepest slope of any Q-value (A.2)."""
    layers = enumerate(copy.deepcopy(network).layers, start=-len(network.layers))  # a copy: iterating changes u and v
    probes = {f"radius_{index}": layer.power_iteration(200).item() for index, layer in layers}
    probes["effective_rank"] = effective_rank(torch.cat([network.features(x).detach() for x in states.split(128)]))
    probes["jacobian_norm"] = max(gradient_norms(network, x, "each").max().item() for x in states.split(128))
    return probes


def probe_adam(args: Args, network: QNetwork, optimizer: torch.optim.Optimizer) -> dict[str, float]:
    """The two terms of Adam's denominator, √v̂ + ρ_S ε. The radii slow down the weights whose √v̂ is the smaller."""
    beta2, product = optimizer.param_groups[0]["betas"][1], float(network.radius_product())
    v_hat = [(state["exp_avg_sq"] / (1 - beta2 ** state["step"])).flatten() for state in optimizer.state.values()]
    median = torch.cat(v_hat).median().sqrt().item() if v_hat else 0.0
    return {"radius_product": product, "scaled_eps": product * args.optimizer_eps, "median_sqrt_v": median}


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
            probes = probe(network, states) | probe_adam(args, network, optimizer)
            run.log_evaluation(evaluate(args, network, eval_rng) | probes)
        run.save()


# ---- Plumbing: the checks and the run folder. The method ends here. ----

SCRIPT = "spectral_schedulers_minatar"
LIBRARIES = ["torch", "numpy", "minatar"]
FORMAT = 1  # of the run folder
Rule = tuple[str, Callable[[Any], bool], str]  # settings, a test of each, and that test in words


def own_rules(args: Args) -> list[Rule]:
    depth = args.conv_layers + 2
    return [
        ("conv_layers", lambda n: 1 <= n <= 4, "from 1 to 4"),
        ("conv_width fc_width", lambda n: n >= 1, "at least 1"),
        ("sn_layers", lambda layers: all(-depth <= index <= -1 for index in layers), f"from -{depth} to -1"),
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
