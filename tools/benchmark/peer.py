"""The peer: Stable-Baselines3's DQN, with PyTorch's `spectral_norm` on the same layers as ours."""

import math
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecEnv, VecFrameStack
from torch import Tensor, nn

from tools.benchmark.cases import Case, Lap
from tools.scripts import RMSPROP, is_atari

MOST_TRANSITIONS = 100_000  # it stores 8 frames for each, so a million on Atari would take 56 GB


class MinAtarFeatures(BaseFeaturesExtractor):
    def __init__(self, space: gymnasium.spaces.Box, args: Any) -> None:
        super().__init__(space, args.fc_width)
        self.layers = nn.Sequential()
        for i in range(args.conv_layers):
            self.layers.extend([nn.Conv2d(args.conv_width if i else space.shape[0], args.conv_width, 3), nn.ReLU()])
            if args.batch_norm:
                self.layers.append(nn.BatchNorm2d(args.conv_width))
        inputs = (10 - 2 * args.conv_layers) ** 2 * args.conv_width
        self.layers += nn.Sequential(nn.Flatten(), nn.Linear(inputs, args.fc_width), nn.ReLU())
        if args.batch_norm:
            self.layers.append(nn.BatchNorm1d(args.fc_width))

    def forward(self, states: Tensor) -> Tensor:
        return self.layers(states)


def make_env(script: str, args: Any, training: bool) -> VecEnv:
    if is_atari(script):
        name = f"ale_py:{args.game.title().replace('_', '')}NoFrameskip-v4"
        wrappers = {"terminal_on_life_loss": training, "clip_reward": training}
        limit = {"max_num_frames_per_episode": 4 * args.max_episode_steps}
        return VecFrameStack(make_atari_env(name, seed=args.seed, wrapper_kwargs=wrappers, env_kwargs=limit), 4)

    from minatar.gym import BaseEnv  # slow, and the peer's time to its first Atari step should not include it

    def minatar() -> gymnasium.Env:
        env = gymnasium.wrappers.TimeLimit(BaseEnv(args.game), args.max_episode_steps)
        space = gymnasium.spaces.Box(0, 1, (env.observation_space.shape[2], 10, 10), bool)  # type: ignore[index,arg-type]
        return gymnasium.wrappers.TransformObservation(env, lambda state: state.transpose(2, 0, 1), space)

    return make_vec_env(minatar, seed=args.seed)


def make_model(script: str, args: Any) -> DQN:
    torch.set_num_threads(args.threads)
    policy: dict[str, Any] = {"optimizer_kwargs": {"eps": args.optimizer_eps}, "net_arch": []}
    if script == RMSPROP or getattr(args, "optimizer", None) == "rmsprop":
        policy["optimizer_class"] = torch.optim.RMSprop
        policy["optimizer_kwargs"] |= {"alpha": 0.95, "centered": True}
    if not is_atari(script):
        policy |= {"features_extractor_class": MinAtarFeatures, "features_extractor_kwargs": {"args": args}}
    model = DQN(
        "CnnPolicy" if is_atari(script) else "MlpPolicy",
        make_env(script, args, training=True),
        learning_rate=args.learning_rate,
        buffer_size=min(args.buffer_size, MOST_TRANSITIONS),
        learning_starts=args.learning_starts,
        batch_size=args.batch_size,
        train_freq=args.train_frequency,
        target_update_interval=args.target_network_frequency,
        exploration_initial_eps=args.start_e,
        exploration_final_eps=args.end_e,
        max_grad_norm=math.inf,
        policy_kwargs=policy,
        seed=args.seed,
        device=args.device,
    )
    for network in (model.q_net, model.q_net_target):
        layers = [module for module in network.modules() if isinstance(module, nn.Linear | nn.Conv2d)]
        for index in args.sn_layers:
            nn.utils.parametrizations.spectral_norm(layers[index])
    model.q_net_target.load_state_dict(model.q_net.state_dict())
    model.q_net_target.eval()
    model.set_logger(Logger(None, []))
    return model


def play(model: DQN, env: VecEnv, steps: int) -> None:
    """The loop of its `evaluate_policy`, on one game, for a number of steps in place of a number of games."""
    states: Any = env.reset()
    for _ in range(steps):
        states, *_ = env.step(model.predict(states, deterministic=True)[0])


def fill(replay: Any) -> None:
    """Repeat what it holds until it is full."""
    for name in ("observations", "next_observations", "actions", "rewards", "dones", "timeouts"):
        array = getattr(replay, name)
        np.take(array[: replay.pos].copy(), np.arange(len(array)), axis=0, out=array, mode="wrap")
    replay.full = True


def training(case: Case, lap: Lap, folder: Path) -> None:
    args = case.args()
    model, eval_env = make_model(case.script, args), make_env(case.script, args, training=False)
    if case.full_replay:
        fill(model.learn(case.steps).replay_buffer)
    while True:
        model.learn(case.steps, reset_num_timesteps=False)
        if case.task == "period":
            play(model, eval_env, args.eval_steps)
            model.save(folder / "model")
            model.save_replay_buffer(folder / "replay")
        lap(case.steps)


def evaluation(case: Case, lap: Lap, folder: Path) -> None:
    args = case.args()
    model, env = make_model(case.script, args), make_env(case.script, args, training=False)
    while True:
        play(model, env, args.eval_steps // 16)
        lap(args.eval_steps // 16)
