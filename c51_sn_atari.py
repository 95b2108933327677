# /// script
# requires-python = ">=3.14,<3.15"  # ale-py has no wheels for 3.15 yet
# dependencies = [
#     "torch>=2.16", "numpy>=2.6", "gymnasium[atari]>=1.4", "ale-py>=0.12.1", "psutil>=7.2",
#     "tyro>=1.0.17", "tensorboard>=2.22", "tqdm", "filelock",
# ]
# ///
"""C51 with spectral normalisation (SN) on Atari: the paper's best agent.

Gogianu et al., "Spectral Normalisation for Deep Reinforcement Learning: an Optimisation Perspective", ICML 2021.
C51 (Bellemare et al., 2017) learns a distribution of the return over 51 fixed values, the atoms, in place of its mean.
The defaults are the paper's (Appendix C, Figure 20); the replay takes 7 GB. The same command again resumes a run.

    python c51_sn_atari.py --game pong                # SN on the hidden linear layer
    python c51_sn_atari.py --game pong --sn-layers    # plain C51
"""

import copy
import json
import math
import operator
import os
import re
import sys
import time
import warnings
import zlib
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args, get_origin, get_type_hints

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

# ---- Spectral normalisation ----


def unit(x: Tensor) -> Tensor:
    """x / ‖x‖. Where that is 0 / 0, as when all weights are zero, ones start the power iteration afresh."""
    return (x / torch.linalg.vector_norm(x)).nan_to_num(nan=1, posinf=1, neginf=1)


class SpectralLayer(nn.Module):
    """A layer that computes Ax / ρ + b, where ρ is the largest singular value of its linear map A (Appendix A.1)."""

    weight: Tensor
    bias: Any  # a tensor, or None
    linear_map: Callable[..., Tensor]  # x -> Ax, which each subclass defines
    adjoint: Callable[..., Tensor]  # y -> Aᵀy, likewise

    def __init__(
        self, *args: Any, normalise: bool = True, norm_gradient: bool = True, lipschitz: float | None = None, **kw: Any
    ) -> None:
        super().__init__(*args, **kw)  # those of nn.Linear or nn.Conv2d
        self.normalise = normalise  # if False, the layer is a plain one whose ρ can still be measured
        self.norm_gradient = norm_gradient  # whether the gradient flows through ρ too
        self.lipschitz = lipschitz  # λ, see `divisor`

    def start_power_iteration(self, *input_shape: int) -> None:
        # Parameters, not buffers: whatever copies or averages the weights into a target network takes these along.
        self.v = nn.Parameter(self.weight.new_empty(input_shape).normal_(), requires_grad=False)
        self.u = nn.Parameter(self.weight.new_empty(self.linear_map(self.v).shape).normal_(), requires_grad=False)
        self.radius = nn.Parameter(self.weight.new_zeros(()), requires_grad=False)
        self.power_iteration(200)

    def power_iteration(self, iterations: int = 1) -> Tensor:
        """Turn v towards the input that A stretches most, and u towards its output. Returns ρ, the spectral radius."""
        for _ in range(iterations):
            with torch.no_grad():
                v = unit(self.adjoint(self.u))  # v <- Aᵀu / ‖Aᵀu‖
            av = self.linear_map(v)
            radius = torch.linalg.vector_norm(av)  # ρ = ‖Av‖ = uᵀAv, whose gradient is uvᵀ
            with torch.no_grad():
                self.u.copy_(unit(av))  # u <- Av / ‖Av‖
                self.v.copy_(v)
                self.radius.copy_(radius)
        return radius

    def divisor(self, radius: Tensor) -> Tensor:
        if self.lipschitz is not None:
            return (radius / self.lipschitz).clamp(min=1)  # the relaxation of Appendix B.4: max(1, ρ / λ)
        return F.threshold(radius, 0, 1)  # ρ, but 1 if all weights are zero

    def forward(self, x: Tensor) -> Tensor:
        if not self.normalise:
            return super().forward(x)
        ax = self.linear_map(x)
        if not torch.is_grad_enabled():  # acting, or a target network
            radius: Tensor = self.radius
        elif self.training and not torch.compiler.is_exporting():
            radius = self.power_iteration()  # an optimiser step moves the weights so little that one keeps up
        else:  # the same ρ and the same gradient, but no change of state
            radius = torch.linalg.vector_norm(self.linear_map(unit(self.v.detach())))
        y = ax / self.divisor(radius if self.norm_gradient else radius.detach())
        if self.bias is not None:
            y += self.bias if isinstance(self, nn.Linear) else self.bias[:, None, None]
        return y


class SpectralLinear(SpectralLayer, nn.Linear):
    """`nn.Linear` with SN: A is the weight matrix."""

    def __init__(self, *args: Any, **kw: Any) -> None:
        super().__init__(*args, **kw)
        self.start_power_iteration(self.in_features)

    def linear_map(self, x: Tensor) -> Tensor:
        return self.weight @ x if x.ndim == 1 else F.linear(x, self.weight)  # equal, and faster for one vector

    def adjoint(self, y: Tensor) -> Tensor:
        return self.weight.T @ y


class SpectralConv2d(SpectralLayer, nn.Conv2d):
    """`nn.Conv2d` with SN: A is the convolution of a whole image of `input_size`, not the reshaped kernel."""

    def __init__(self, *args: Any, input_size: tuple[int, int] | None = None, **kw: Any) -> None:
        super().__init__(*args, **kw)
        five_kernels = 5 * np.multiply(self.kernel_size, self.dilation)  # on larger images, ρ is nearly the same
        self.start_power_iteration(self.in_channels, *(input_size or five_kernels))

    def linear_map(self, x: Tensor) -> Tensor:
        if self.padding_mode == "zeros":
            return F.conv2d(x, self.weight, None, self.stride, self.padding, self.dilation, self.groups)
        return nn.Conv2d.forward(self, x) - nn.Conv2d.forward(self, 0 * x)  # (Ax + b) - b

    def adjoint(self, y: Tensor) -> Tensor:
        # The transposed convolution, for any stride and padding: backpropagating y through x -> Ax gives Aᵀy.
        with torch.inference_mode(False), torch.no_grad():  # in inference mode, nothing is backpropagated
            backward = torch.func.vjp(self.linear_map, self.v.clone())[1]
            return backward(y.clone())[0]


# ---- DQN ----


@dataclass
class Args:
    game: str = "breakout"  # any single-player game: space_invaders, SpaceInvaders or ALE/SpaceInvaders-v5
    seed: int = 1  # decides the initial weights and every random stream
    device: str = field(default_factory=lambda: "cuda" if torch.cuda.is_available() else "cpu")  # cpu, cuda or cuda:N
    threads: int = field(default_factory=lambda: min(8, torch.get_num_threads()))  # CPU threads for torch
    run_dir: str | None = None  # the run's folder; None names one under runs/ after the settings
    force_resume: bool = False  # go on with a run that another version of this file began

    sn_layers: tuple[int, ...] = (-2,)  # layers to normalise, counted from the output (-1); bare, it turns SN off
    norm_gradient: Literal["linear", "all", "none"] = "linear"  # layers whose gradient also flows through the radius
    lipschitz: float | None = None  # leave a chosen layer alone until its radius passes this value
    n_atoms: int = 51  # values that the return can take
    v_min: float = -10.0  # the lowest of them
    v_max: float = 10.0  # the highest of them

    total_timesteps: int = 50_000_000  # agent steps to train for; a larger number extends a finished run
    learning_rate: float = 2.5e-4  # the optimiser's step size
    optimizer_eps: float = 3.125e-4  # the epsilon in the optimiser's denominator
    buffer_size: int = 1_000_000  # frames in the replay, 7 kB each
    batch_size: int = 32  # transitions in an update
    gamma: float = 0.99  # the discount
    learning_starts: int = 50_000  # steps of warm-up before the first update
    train_frequency: int = 4  # steps between updates
    target_network_frequency: int = 10_000  # steps between copies to the target network
    start_e: float = 1.0  # chance of a random action during the warm-up
    end_e: float = 0.01  # chance of a random action once exploration is over
    exploration_steps: int = 1_000_000  # the step at which that chance reaches --end-e
    eval_frequency: int = 250_000  # steps between evaluations, and between checkpoints
    eval_steps: int = 125_000  # steps of play in an evaluation; 0 skips it
    eval_e: float = 0.001  # chance of a random action in evaluation
    max_episode_steps: int = 27_000  # steps, of 4 frames each, after which a game is cut short


class LargeLinear(SpectralLinear):
    """Equals `SpectralLinear`. On AMD's processors it computes xAᵀ as a convolution, which is faster there."""

    on_amd: bool = torch.cpu.get_capabilities().get("sse4a", False)  # instructions that Intel's and Arm's lack

    def linear_map(self, x: Tensor) -> Tensor:
        if not (self.on_amd and x.is_cpu and x.ndim == 2 and x.numel() > 0):
            return super().linear_map(x)
        image = self.weight[None, None].permute(0, 3, 1, 2)  # each row of A is a pixel
        kernels = x[:, :, None, None]  # each row of x is a 1x1 kernel
        products = F.conv2d(image, kernels, dilation=2)  # dilation does nothing to 1x1, but selects the fast routine
        return products[0, :, 0].contiguous()  # (1, batch, 1, outputs) -> (batch, outputs)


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
        self.hidden = nn.Sequential(LargeLinear(7 * 7 * 64, 512), nn.ReLU(inplace=True))
        self.output = SpectralLinear(512, n_actions * args.n_atoms)
        self.atoms = nn.Buffer(torch.linspace(args.v_min, args.v_max, args.n_atoms))
        counted = [*self.convolutions, *self.hidden, self.output]  # --sn-layers counts these, and -1 is the last
        self.layers = [module for module in counted if isinstance(module, SpectralLayer)]
        prepare_layers(args, self)  # Xavier's initial weights, and SN off in every layer that is not chosen

    def features(self, states: Tensor) -> Tensor:
        x = torch.stack(states.unbind(1), dim=3)  # the four frames go last in memory, where convolutions are fastest
        x = x.permute(0, 3, 1, 2).float().div_(255)
        x = self.convolutions(x)  # (batch, 4, 84, 84) -> (batch, 64, 7, 7)
        return self.hidden(x.permute(0, 2, 3, 1).flatten(1))  # in memory order, so nothing is copied

    def logits(self, states: Tensor) -> Tensor:
        return self.output(self.features(states)).unflatten(1, (self.n_actions, -1))  # (batch, actions, atoms)

    def forward(self, states: Tensor) -> Tensor:
        return self.logits(states).softmax(2) @ self.atoms  # Q(s, a) = Σᵢ pᵢ(s, a) zᵢ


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

    def __init__(self, capacity: int, state: np.ndarray) -> None:
        self.capacity = capacity
        self.count = 0  # frames ever added
        size = capacity + 4  # the spare slots keep the state of the oldest transition from being overwritten
        self.frames = np.zeros((size, *state.shape[1:]), state.dtype)
        self.actions = np.zeros(size, np.int64)
        self.rewards = np.zeros(size, np.float32)
        self.terminals = np.zeros(size, bool)
        self.arrays: list[np.ndarray] = [self.frames, self.actions, self.rewards, self.terminals]

    def add(
        self, state: np.ndarray, action: int, reward: float, next_state: np.ndarray, terminal: bool, new_game: bool
    ) -> None:
        if new_game:  # otherwise the state is the last four frames that were added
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
        arrays = [windows, self.actions[slots], self.rewards[slots], self.terminals[slots]]
        frames, actions, rewards, terminals = (torch.from_numpy(a).to(device, non_blocking=True) for a in arrays)
        return Batch(frames[:, :4], actions, rewards, frames[:, 1:], terminals)


class Game:
    """Atari as in Appendix C.1. A step is 4 frames; a state is the last 4 steps' screens, 84x84 and grey."""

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
        self.n_actions = len(self.env.ale.get_action_set())
        self.max_steps = args.max_episode_steps
        self.restart()

    def restart(self) -> None:
        states, info = self.env.reset()
        self.state: np.ndarray = states[0]
        self.lives = info["lives"][0]
        self.score = 0.0
        self.steps = 0
        self.over = False

    def step(self, action: int) -> tuple[float, bool]:
        """Returns the reward, and whether the bootstrap ends here. It goes on in a game that is only cut short."""
        self.env.send(np.array([action]))
        return self.receive()

    def receive(self) -> tuple[float, bool]:
        [self.state], [reward], [game_over], [truncated], info = self.env.recv()
        lost_life = info["lives"][0] < self.lives
        self.lives = info["lives"][0]
        self.score += float(reward)
        self.steps += 1
        self.over = game_over or truncated or self.steps >= self.max_steps
        return min(max(reward, -1), 1), game_over or lost_life  # a lost life ends the bootstrap, but not the game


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


def project(values: Tensor, probabilities: Tensor, atoms: Tensor) -> Tensor:
    """Move a distribution over `values` onto the atoms. Each value shares its mass between its two nearest atoms."""
    positions = (values.clamp(atoms[0], atoms[-1]) - atoms[0]) / (atoms[-1] - atoms[0]) * (len(atoms) - 1)
    distances = (positions[:, :, None] - torch.arange(len(atoms), device=atoms.device)).abs()  # (batch, value, atom)
    return (probabilities[:, :, None] * (1 - distances).relu()).sum(1)  # an atom that is hit exactly gets it all


def td_loss(network: QNetwork, target: QNetwork, batch: Batch, gamma: float) -> tuple[Tensor, Tensor]:
    """The cross-entropy of Z(s, a) against r + γ Z_target(s', a*), where a* has the highest mean."""
    rows = torch.arange(len(batch.actions), device=batch.actions.device)
    with torch.no_grad():
        next_distributions = target.logits(batch.next_states).softmax(2)
        greedy = (next_distributions @ target.atoms).argmax(1)
        values = batch.rewards[:, None] + gamma * ~batch.terminals[:, None] * target.atoms
        wanted = project(values, next_distributions[rows, greedy], target.atoms)
    logits = network.logits(batch.states)[rows, batch.actions]
    return F.cross_entropy(logits, wanted), logits.detach().softmax(1) @ network.atoms


def make_optimizer(args: Args, network: QNetwork) -> torch.optim.Optimizer:
    parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
    return torch.optim.Adam(parameters, args.learning_rate, eps=args.optimizer_eps, fused=True)


def backpropagate(
    args: Args, network: QNetwork, target: QNetwork, optimizer: torch.optim.Optimizer, batch: Batch
) -> tuple[Tensor, Tensor]:
    """Leave the loss's gradient in the network, for the optimiser's step."""
    loss, q_values = td_loss(network, target, batch, args.gamma)
    optimizer.zero_grad()
    loss.backward()
    return loss.detach(), q_values.detach()


def train(args: Args) -> None:
    args = tidy(args)
    check(args)
    torch.set_flush_denormal(True)  # numbers below 1e-38 become 0, because CPUs are very slow with them
    np.empty(32_000_000, np.uint8)  # after freeing this, malloc reuses large blocks and spares the page faults
    torch.set_num_threads(args.threads)
    torch.manual_seed(args.seed)
    torch.backends.cudnn.deterministic = True  # so that a seed repeats on a GPU too
    game = Game(args, np.random.default_rng(args.seed))  # only to learn the shapes
    network = QNetwork(args, game.state.shape, game.n_actions)
    network.to(args.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    target = copy.deepcopy(network)
    optimizer = make_optimizer(args, network)
    replay = ReplayBuffer(args.buffer_size, game.state)
    policy = graphed(network, args.device)  # the same two, but on a GPU replayed without their Python: see CudaGraph
    compute_gradient = graphed(backpropagate, args.device)
    with RunFolder(args, replay, network=network, target=target, optimizer=optimizer) as run:
        run.resume()
        while run.step < args.total_timesteps:
            # A fresh game and fresh random streams, so that a run resumed here goes on as if it had never stopped.
            first = run.step + 1
            last = min(math.ceil(first / args.eval_frequency) * args.eval_frequency, args.total_timesteps)
            rng, eval_rng, probe_rng = np.random.default_rng([args.seed, first]).spawn(3)
            game = Game(args, rng)
            for step in range(first, last + 1):
                state = game.state
                epsilon = exploration(args, step)
                [action] = act(policy, state[None], epsilon, rng, args.device)
                reward, terminal = game.step(action)
                replay.add(state, action, reward, game.state, terminal, new_game=game.steps == 1)
                if game.over:
                    run.games.append((game.score, game.steps))
                    game.restart()

                if step > args.learning_starts and step % args.train_frequency == 0:
                    batch = replay.sample(args.batch_size, rng, args.device)
                    run.updates.append(compute_gradient(args, network, target, optimizer, batch))
                    optimizer.step()
                if step % args.target_network_frequency == 0:
                    target.load_state_dict(network.state_dict())  # the weights, and u, v and ρ with them
                if step % 1000 == 0 or step == last:
                    run.log_progress(step, epsilon)

            if args.eval_steps:
                states = replay.sample(2048, probe_rng, args.device).states
                run.rows.append({"step": last} | evaluate(args, network, eval_rng) | probe(network, states))
            run.save()


# ---- Evaluation and probes. The method ends here. ----


def evaluate(args: Args, network: QNetwork, rng: np.random.Generator) -> dict[str, float]:
    """Play side by side until the budget is spent, then finish every game: dropping them would favour short ones."""
    games = [Game(args, rng) for _ in range(min(16, math.ceil(args.eval_steps / 1000)))]
    torch.set_num_threads(max(1, args.threads // 2))  # idle ones spin, on cores that the emulators need
    scores = []
    steps = 0
    while games:
        actions = act(network, np.array([game.state for game in games]), args.eval_e, rng, args.device)
        steps += len(games)
        for game, action in zip(games, actions, strict=True):
            game.env.send(np.array([action]))  # the emulators now run at the same time
        for game in games:
            game.receive()
            if game.over:
                scores.append(game.score)
                if steps < args.eval_steps:
                    game.restart()
        games = [game for game in games if not game.over]
    torch.set_num_threads(args.threads)
    return {"mean_return": sum(scores) / len(scores), "episodes": len(scores)}


def effective_rank(features: Tensor, share: float = 0.99) -> int:
    """The fewest singular values of Φ that hold `share` of their sum (Appendix C.4)."""
    singular_values = torch.linalg.svdvals(features)  # (states, width) -> descending
    sums_before = singular_values.cumsum(0) - singular_values
    return int((sums_before < share * singular_values.sum()).sum())


def probe(network: QNetwork, states: Tensor) -> dict[str, float]:
    """Each layer's radius (B.5) and the features' rank (C.4)."""
    network = copy.deepcopy(network).eval()  # a copy, because power iteration changes u and v
    probes = {f"radius_{i}": network.layers[i].power_iteration(200).item() for i in range(-len(network.layers), 0)}
    probes["effective_rank"] = effective_rank(torch.cat([network.features(x).detach() for x in states.split(128)]))
    return probes


# ---- Plumbing: the flags' effect on the layers, the checks, the run folder and CUDA graphs ----

SCRIPT = Path(__file__).stem  # so a renamed copy has run folders of its own
ORIGIN = "c51_sn_atari"  # the tools run a copy in this script's place, and draw the two side by side
FINGERPRINT = f"{zlib.crc32(Path(__file__).read_text(encoding='utf-8').encode()):08x}"
GAMES = sorted(set(ale_py.roms.get_all_rom_ids()) - {"combat", "joust", "maze_craze", "warlords"})  # two-player ROMs


def prepare_layers(args: Args, network: QNetwork) -> None:
    """Every layer is a spectral one, so that `probe` can measure it, but only the chosen ones divide by ρ."""
    if not all(-len(network.layers) <= index <= -1 for index in args.sn_layers):
        sys.exit(f"--sn-layers must be from -{len(network.layers)} to -1, not {args.sn_layers}")
    chosen = [network.layers[index] for index in args.sn_layers]
    for layer in network.modules():
        if isinstance(layer, SpectralLinear | SpectralConv2d):
            layer.normalise = layer in chosen
            layer.norm_gradient = {"all": True, "linear": layer.weight.ndim == 2, "none": False}[args.norm_gradient]
            layer.lipschitz = args.lipschitz
            nn.init.xavier_uniform_(layer.weight)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
            layer.power_iteration(200)


def tidy(args: Args) -> Args:
    """One spelling for each run: "SpaceInvaders-v0" is space_invaders, and layers -3 -2 -2 are -2 -3."""
    letters = re.sub(r"^(ale|minatar)/|(noframeskip|deterministic)?-v\d$|[\W_]", "", args.game.lower())
    game = {game.replace("_", ""): game for game in GAMES}.get(letters, args.game)
    return replace(args, game=game, device=args.device.lower(), sn_layers=tuple(sorted(set(args.sn_layers))[::-1]))


def check(args: Args) -> None:
    def require(names: str, holds: Callable[[Any], bool], requirement: str) -> None:
        for name in names.split():
            if not holds(getattr(args, name)):
                sys.exit(f"--{name.replace('_', '-')} must be {requirement}, not {getattr(args, name)}")

    choices = {name: get_args(kind) for name, kind in get_type_hints(Args).items() if get_origin(kind) is Literal}
    gpus = ["cuda", *(f"cuda:{i}" for i in range(torch.cuda.device_count()))] if torch.cuda.is_available() else []
    for name, values in {**choices, "game": GAMES, "device": ["cpu", *gpus]}.items():
        require(name, values.__contains__, f"one of {', '.join(map(str, values))}")
    require("seed", lambda n: 0 <= n < 2**32, "from 0 to 2^32 - 1")
    require("total_timesteps eval_frequency train_frequency target_network_frequency", lambda n: n >= 1, "at least 1")
    require("learning_starts exploration_steps eval_steps", lambda n: n >= 0, "at least 0")
    require("buffer_size max_episode_steps", lambda n: 1 <= n <= 10**12, "from 1 to 10^12")
    require("gamma start_e end_e eval_e", lambda x: 0 <= x <= 1, "from 0 to 1")
    require("learning_rate optimizer_eps lipschitz", lambda x: x is None or 0 < x < math.inf, "a finite number above 0")
    require("threads", lambda n: 1 <= n <= 1024, "from 1 to 1024")
    require("batch_size", lambda n: 1 <= n <= 8192, "from 1 to 8192")
    frames = psutil.virtual_memory().available // (84 * 84)
    require("buffer_size", lambda n: n <= frames, f"at most {frames}, the frames that fit in the free memory")
    require("n_atoms", lambda n: 2 <= n <= 1024, "from 2 to 1024")
    require("v_min v_max", math.isfinite, "a finite number")
    require("v_min", lambda x: x < args.v_max, "below --v-max")


def identity(settings: dict[str, Any]) -> dict[str, str]:
    """The settings that make a run what it is, as text: {"sn-layers": "-2,-3", ...}."""
    free = {"total_timesteps", "device", "threads", "run_dir", "force_resume"}  # these may change between starts
    lists = {name: ",".join(map(str, x)) or "none" for name, x in settings.items() if isinstance(x, tuple | list)}
    return {name.replace("_", "-"): str(value) for name, value in (settings | lists).items() if name not in free}


def run_path(args: Args) -> Path:
    defaults = identity(vars(Args(game=args.game, seed=args.seed)))
    changes = [f"{flag}={text}" for flag, text in identity(vars(args)).items() if text != defaults[flag]]
    name = re.sub(r'[\\/:*?"<>|]', "-", "__".join([args.game, *changes]))
    longest = 90 if sys.platform == "win32" else 230  # Windows allows 260 characters a path, the others 255 a name
    if len(name) > longest:
        name = f"{name[: longest - 10]}-{zlib.crc32(name.encode()):08x}"
    return Path(args.run_dir or f"runs/{SCRIPT}/{name}__seed{args.seed}").expanduser()


class RunFolder(ExitStack):
    """A run's logs, results and checkpoint. The end of its `with` block closes what `resume` has opened."""

    def __init__(self, args: Args, replay: ReplayBuffer, **parts: Any) -> None:
        super().__init__()
        self.args = args
        self.replay = replay
        self.parts = parts  # each has a state_dict
        self.path = run_path(args)
        self.rows: list[dict[str, float]] = []  # of results.csv
        self.games: list[tuple[float, int]] = []  # each game's score and length, since the last log
        self.updates: list[tuple[Tensor, Tensor]] = []  # what `backpropagate` has returned, likewise

    def resume(self) -> None:
        self.enter_context(filelock.FileLock(self.path / ".lock", timeout=0))  # this also makes the folder
        self.step = self.read_config()  # from here on, the last step that was logged
        if self.step >= self.args.total_timesteps:
            self.say(f"{self.path} has already reached step {self.step:,}. A larger --total-timesteps extends it.")
            return
        if self.step or (self.path / "checkpoint.pt").exists():
            self.load()
        self.publish()
        self.say(f"{self.path}: from step {self.step:,} to {self.args.total_timesteps:,}")
        for index, layer in enumerate(self.parts["network"].layers, start=-len(self.parts["network"].layers)):
            self.say(f"  layer {index}: {'normalised' if layer.normalise else 'plain':10} {layer}")
        self.writer = self.enter_context(SummaryWriter(self.path, purge_step=self.step + 1))  # hides a lost period
        self.bar = self.enter_context(tqdm(total=self.args.total_timesteps, initial=self.step, disable=None))
        self.clock = time.perf_counter()

    def say(self, text: str) -> None:
        try:
            tqdm.write(text)
        except OSError:  # as in `| head`
            sys.stdout = None
            sys.exit("Stopped, because the output was closed. The same command resumes from the last checkpoint.")

    def log_progress(self, step: int, epsilon: float) -> None:
        if self.games:
            self.writer.add_scalar("charts/episodic_return", np.mean([score for score, _ in self.games]), step)
            self.writer.add_scalar("charts/episodic_length", np.mean([length for _, length in self.games]), step)
            self.games = []
        if self.updates:
            loss, q_values = (torch.stack(column).mean().item() for column in zip(*self.updates, strict=True))
            if not math.isfinite(loss + nn.utils.get_total_norm(self.parts["network"].parameters()).item()):
                sys.exit(f"The loss or the weights are not finite at step {step:,}. Try a lower --learning-rate.")
            self.writer.add_scalar("losses/td_loss", loss, step)
            self.writer.add_scalar("losses/q_values", q_values, step)
            self.updates = []
        self.writer.add_scalar("charts/epsilon", epsilon, step)
        self.writer.add_scalar("charts/SPS", (step - self.step) / (time.perf_counter() - self.clock), step)
        self.bar.update(step - self.step)
        self.step = step
        self.clock = time.perf_counter()

    def save(self) -> None:
        row = self.rows[-1] if self.args.eval_steps else {}
        tags = {"mean_return": "eval/episodic_return", "episodes": "eval/episodes"}
        for name in row.keys() - {"step"}:
            self.writer.add_scalar(tags.get(name, f"probes/{name}"), row[name], self.step)
        self.writer.flush()
        # Views of the filled part of the replay, in pieces, so that `load` can free each as soon as it is copied.
        replay = [list(map(torch.from_numpy, np.array_split(a[: self.replay.count], 16))) for a in self.replay.arrays]
        checkpoint = {"step": self.step, "rows": self.rows, "replay": replay, "replay_count": self.replay.count}
        self.write("checkpoint.pt", checkpoint | {name: part.state_dict() for name, part in self.parts.items()})
        self.publish()
        if row:
            self.say(f"step {self.step:,}: mean return {row['mean_return']:.2f} over {row['episodes']} games")
        self.clock = time.perf_counter()

    def publish(self) -> None:
        """Write what people read. config.json comes last, so its step says that the others are up to date."""
        columns = list(self.rows[-1]) if self.rows else ["step", "mean_return", "episodes"]
        lines = [",".join(str(row.get(column, "")) for column in columns) for row in self.rows]
        config = {"script": SCRIPT, "origin": ORIGIN, "fingerprint": FINGERPRINT, "format": 1, "step": self.step}
        config |= {"settings": vars(self.args), "versions": {x: version(x) for x in ("torch", "numpy", "ale-py")}}
        try:
            if self.step:
                self.write("model.pt", {name: x.cpu() for name, x in self.parts["network"].state_dict().items()})
                self.write("results.csv", "\n".join([",".join(columns), *lines]) + "\n")
            self.write("config.json", json.dumps(config, indent=2, default=str) + "\n")
        except PermissionError as error:  # on Windows, while a spreadsheet has the file open
            self.say(f"{error.filename2} is in use. Once it is free, the next save or the same command updates it.")

    def load(self) -> None:
        try:
            checkpoint = torch.load(self.path / "checkpoint.pt", map_location="cpu", weights_only=True)
            for name, part in self.parts.items():
                part.load_state_dict(checkpoint[name])
        except Exception as error:  # torch raises many kinds
            sys.exit(f"{self.path / 'checkpoint.pt'} is missing, damaged or does not fit this code: {error}")
        self.step = checkpoint["step"]
        self.rows = checkpoint["rows"]
        self.replay.count = checkpoint["replay_count"]
        for array, pieces in zip(self.replay.arrays, checkpoint["replay"], strict=True):
            for place in np.array_split(array[: self.replay.count], len(pieces)):
                place[:] = pieces.pop(0).numpy()

    def read_config(self) -> int:
        """The step that this run has reached. Refuses a folder that other settings or other code made."""
        if not any((self.path / name).exists() for name in ("config.json", "results.csv", "model.pt", "checkpoint.pt")):
            return 0
        try:
            config = json.loads((self.path / "config.json").read_bytes())
            theirs = identity(config["settings"])
        except FileNotFoundError, ValueError, KeyError, TypeError:
            sys.exit(f"{self.path} holds no run: its config.json is missing or damaged. Choose another --run-dir.")
        ours = identity(vars(self.args))
        if others := [f"--{flag}={text}" for flag, text in theirs.items() if ours.get(flag, text) != text]:
            sys.exit(f"{self.path} holds a run with {' '.join(others)}. Choose another --run-dir.")
        changes = [f"only one has --{flag}" for flag in sorted(ours.keys() ^ theirs.keys())]
        if (config["script"], config.get("fingerprint", FINGERPRINT)) != (SCRIPT, FINGERPRINT):
            changes.append(f"{config['script']}.py as it was then")
        if changes and not self.args.force_resume:
            sys.exit(f"Other code made {self.path} ({', '.join(changes)}). Use another --run-dir, or --force-resume.")
        return config["step"]

    def write(self, name: str, content: str | dict[str, Any]) -> None:
        """Replace a file in one go, so that a crash leaves the old one or the new one."""
        temporary = self.path / f"{name}.tmp"
        try:
            with temporary.open("wb") as file:
                if isinstance(content, str):
                    file.write(content.encode())
                else:
                    torch.save(content, file)
                file.flush()
                os.fsync(file.fileno())
            temporary.replace(self.path / name)
        except RuntimeError as error:  # torch.save hides what interrupted it: Ctrl-C, or a full disk
            raise error.__context__ or error from None
        finally:
            temporary.unlink(missing_ok=True)


def graphed(function: Any, device: str) -> Any:
    return CudaGraph(function) if device.startswith("cuda") else function


class CudaGraph:
    """Equals `function`. Launching its kernels takes longer than running them, so it replays a recording of them.

    A replay runs no Python. So `function` is called as usual if it waits for the GPU, as `.item()` does, or if more
    than the values in tensors has changed since the first call: an argument, a setting, or a module's attribute.
    It cannot see NumPy's random numbers or a global counter. If you add one, make `graphed` return `function`.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.arguments: tuple[Any, ...] | None = None  # the first call's; the recording reads the tensors among them
        self.graph: torch.cuda.CUDAGraph | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.function, name)  # such as a network's n_actions

    def __call__(self, *arguments: Any) -> Any:
        if self.arguments is None:
            return self.first_call(arguments)
        given = leaves(arguments)
        if self.waits or self.has_changed(given):
            return self.function(*arguments)
        if self.graph is None:
            self.graph = self.record(self.arguments)
        for kept, new in zip(self.leaves, given, strict=True):
            if isinstance(kept, Tensor):
                kept.copy_(new)
        self.graph.replay()
        for parameter, gradient in self.gradients:  # `zero_grad` may have taken them away
            parameter.grad = gradient
        return cloned(self.result)  # the next replay overwrites the original

    def first_call(self, arguments: tuple[Any, ...]) -> Any:
        """An ordinary call, in which CUDA's libraries set themselves up, and we see whether `function` waits."""
        with torch.inference_mode(False):
            self.arguments = cloned(arguments)
        self.leaves = leaves(self.arguments)
        modules = [part for x in [self.function, *self.leaves] if isinstance(x, nn.Module) for part in x.modules()]
        self.tables = [vars(x) for x in modules] + [vars(x) for x in self.leaves if isinstance(x, Args)]
        self.tables += [x for table in self.tables for x in table.values() if isinstance(x, dict) and x]  # parameters
        self.attributes = [x for table in self.tables for x in table.values()]
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode("warn")
            result = self.function(*arguments)
            torch.cuda.set_sync_debug_mode("default")
        self.waits = any("called a synchronizing" in str(warning.message) for warning in caught)
        return result

    def has_changed(self, given: list[Any]) -> bool:
        for kept, new in zip(self.leaves, given, strict=True):
            if not (kept.shape == new.shape if isinstance(kept, Tensor) else kept is new):
                return True
        attributes = [x for table in self.tables for x in table.values()]
        return not all(map(operator.is_, attributes, self.attributes, strict=False))

    def record(self, arguments: tuple[Any, ...]) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        learning = torch.is_grad_enabled()
        stream = torch.cuda.Stream(next(x.device for x in self.leaves if isinstance(x, Tensor)))
        # A recording in inference mode would leave CUDA's random generator unfit for one outside it.
        with torch.inference_mode(False), torch.set_grad_enabled(learning), torch.cuda.graph(graph, stream=stream):
            self.result = self.function(*arguments)  # its kernels are only noted, not run
        self.gradients = [(p, p.grad) for x in self.leaves if isinstance(x, nn.Module) for p in x.parameters()]
        return graph


def leaves(nested: Any) -> list[Any]:
    found: list[Any] = []
    torch.fx.node.map_aggregate(nested, found.append)
    return found


def cloned(nested: Any) -> Any:
    return torch.fx.node.map_aggregate(nested, lambda x: x.clone() if isinstance(x, Tensor) else x)


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="replace", line_buffering=True)  # type: ignore[union-attr]
    try:
        train(tyro.cli(Args, description=__doc__))
    except filelock.Timeout as error:
        sys.exit(f"Another process is training in {Path(error.lock_file).parent}. Choose another --run-dir.")
    except OSError as error:
        sys.exit(f"Could not write to the run's folder (--run-dir): {error}")
    except MemoryError as error:
        sys.exit(f"--buffer-size is too large for this machine: {error}")
    except KeyboardInterrupt:
        print("Stopped. The same command resumes from the last checkpoint.", file=sys.stderr)
        sys.exit(130)
