"""The environments, the replays and evaluation, on the real games."""

import tracemalloc

import gymnasium
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import adam, add, curves, each_script, minatar, play, train
from tools.report.references import ATARI_SCORES


def new_game(script, seed=0, **settings):
    return script.Game(script.Args(**settings), np.random.default_rng(seed))


class Always(torch.nn.Module):
    """A network that always prefers one action."""

    def __init__(self, action, n_actions):
        super().__init__()
        self.action, self.n_actions = action, n_actions

    def forward(self, states):
        return torch.eye(self.n_actions)[[self.action] * len(states)]


def evaluate(script, network, **settings):
    return script.evaluate(script.Args(device="cpu", threads=1, **settings), network, np.random.default_rng(0))


def as_bytes(transition):
    state, action, reward, next_state, terminal = (np.asarray(part) for part in transition)
    return state.tobytes(), int(action), float(reward), next_state.tobytes(), bool(terminal)


def everything_in(replay):
    batch = replay.sample(25 * replay.capacity, np.random.default_rng(0), "cpu")
    return {as_bytes(transition) for transition in zip(*batch, strict=True)}


@pytest.mark.parametrize("game", minatar.GAMES)
def test_every_minatar_game_trains(game):
    assert curves(train(minatar, game=game))["losses/td_loss"][-1][0] == 80


@pytest.mark.parametrize(("game", "score"), [("asterix", 0.49), ("breakout", 0.52), ("space_invaders", 2.86)])
def test_evaluation_at_epsilon_one_scores_like_table_3s_random_agent(game, score):
    result = evaluate(minatar, Always(0, 6), game=game, eval_e=1.0, eval_steps=30_000)
    assert result["mean_return"] == pytest.approx(score, rel=0.15)


def test_minatar_has_six_actions_a_tenth_of_them_sticky():
    game, stuck = new_game(minatar, game="freeway"), []
    for _ in range(2000):
        action = (game.env.last_action + 1) % 6
        game.step(action)
        stuck.append(game.env.last_action != action)
    assert game.n_actions == 6 and np.mean(stuck) == pytest.approx(0.1, abs=0.02)


@pytest.mark.parametrize(("script", "game", "n_actions"), [(minatar, "seaquest", 6), (adam, "breakout", 4)])
def test_an_idle_agent_is_cut_at_the_step_limit(script, game, n_actions):
    result = evaluate(script, Always(0, n_actions), game=game, eval_e=0, eval_steps=250, max_episode_steps=100)
    assert result == {"mean_return": 0, "episodes": 3}


def test_evaluation_finishes_every_game_that_it_starts(monkeypatch):
    started, ended, restart, step = [], [], minatar.Game.restart, minatar.Game.step
    monkeypatch.setattr(minatar.Game, "restart", lambda game: started.append(game) or restart(game))

    def recorded(game, action):
        step(game, action)
        ended.extend([(game.score, game.steps)] * game.over)

    monkeypatch.setattr(minatar.Game, "step", recorded)
    result = evaluate(minatar, Always(0, 6), game="space_invaders", eval_e=1, eval_steps=4000)
    scores, lengths = np.array(ended).T
    assert result == {"mean_return": pytest.approx(scores.mean()), "episodes": len(started)}
    assert len(set(started)) == 4 and 4000 <= lengths.sum() < 4000 + 4 * lengths.max()


@each_script([minatar, adam])
def test_a_cut_game_bootstraps_from_its_own_last_observation(script, monkeypatch):
    """Compared with the same game under no limit."""
    added, store = [], script.ReplayBuffer.add

    def recorded(replay, *step, **new_game):
        added.append(step)
        store(replay, *step, **new_game)

    monkeypatch.setattr(script.ReplayBuffer, "add", recorded)
    settings = {"game": "space_invaders" if script is minatar else "seaquest", "total_timesteps": 12, "eval_steps": 0}
    train(script, max_episode_steps=1000, **settings)
    folder = train(script, max_episode_steps=10, run_dir="cut", **settings)
    whole, cut = added[:12], added[12:]
    assert list(map(as_bytes, cut[:10])) == list(map(as_bytes, whole[:10])) and not cut[9][4]
    assert not np.array_equal(cut[10][0], cut[9][3])
    assert curves(folder)["charts/episodic_length"] == [(12, 10)]


@pytest.mark.parametrize("steps", [30, 40, 333])
@each_script([minatar, adam])
def test_the_replay_equals_a_list_of_real_transitions(script, steps):
    game, rng = new_game(script, max_episode_steps=35), np.random.default_rng(0)
    replay, slots = script.ReplayBuffer(40, game.state), []
    for action in rng.integers(game.n_actions, size=steps):
        transition = play(game, action)
        slots += [None] * 4 * (script is adam and game.steps == 1)  # an Atari game's first state takes four
        slots.append(as_bytes(transition))
        add(replay, transition, game)
    assert everything_in(replay) == set(slots[-40:]) - {None}


def test_the_atari_loop_stores_what_the_agent_saw_across_games_and_periods(monkeypatch):
    seen, replays, store = set(), set(), adam.ReplayBuffer.add

    def recorded(replay, *step, new_game):
        seen.add(as_bytes(step))
        replays.add(replay)
        store(replay, *step, new_game)

    monkeypatch.setattr(adam.ReplayBuffer, "add", recorded)
    train(adam, game="seaquest", buffer_size=100, learning_starts=60, total_timesteps=60, eval_steps=0)
    assert everything_in(*replays) == seen


@given(games=st.lists(st.lists(st.booleans(), min_size=1, max_size=9), min_size=1, max_size=6), size=st.integers(1, 20))
def test_the_atari_replay_equals_a_list_for_any_pattern_of_games_and_lost_lives(games, size):
    replay, slots, number = adam.ReplayBuffer(size, np.zeros((4, 1, 1), np.uint8)), [], 0
    for terminals in games:
        number += 1
        state = np.array([0, 0, 0, number], np.uint8).reshape(4, 1, 1)
        slots += [None] * 4
        for i, terminal in enumerate(terminals):
            number += 1
            next_state = np.append(state[1:], np.full((1, 1, 1), number, np.uint8), axis=0)
            replay.add(state, number % 5, number / 2, next_state, terminal, new_game=i == 0)
            slots.append(as_bytes((state, number % 5, number / 2, next_state, terminal)))
            state = next_state
        assert everything_in(replay) == set(slots[-size:]) - {None}


def test_the_atari_replay_takes_seven_kilobytes_a_step():
    tracemalloc.start()
    replay = adam.ReplayBuffer(10_000, np.zeros((4, 84, 84), np.uint8))
    used, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert used / replay.capacity == pytest.approx(7056, rel=0.01)


def test_all_57_atari_games_start_and_take_steps():
    assert len(ATARI_SCORES) == 57 and set(ATARI_SCORES) < set(adam.GAMES)
    for name in ATARI_SCORES:
        game = new_game(adam, game=name)
        for action in range(game.n_actions):
            game.step(action)
        assert game.state.shape == (4, 84, 84) and game.state.any() and game.steps == game.n_actions


@pytest.mark.parametrize("name", ["Breakout", "Pong"])
def test_atari_observations_agree_with_gymnasiums_preprocessing(name):
    game = new_game(adam, game=name.lower(), seed=3)
    _, info = game.env.reset(seed=3)
    game.step(0)
    env = gymnasium.make(f"{name}NoFrameskip-v4")
    theirs = gymnasium.wrappers.AtariPreprocessing(env, noop_max=0)
    theirs = gymnasium.wrappers.FrameStackObservation(theirs, 4, padding_type="zero")
    theirs.reset(seed=0)
    for _ in range(info["episode_frame_number"][0]):  # the same no-op start
        env.step(0)
    state, *_ = theirs.step(0)
    assert not game.state[:2].any() and not state[:2].any()
    for i, action in enumerate(np.random.default_rng(0).integers(game.n_actions, size=80)):
        game.step(action)
        state, *_ = theirs.step(action)
        assert i < 3 or np.abs(game.state.astype(int) - state).max() <= 1


def test_atari_starts_vary_by_up_to_30_no_ops():
    game = new_game(adam)
    no_ops = {game.env.reset()[1]["episode_frame_number"][0] for _ in range(60)}
    assert len(no_ops) > 15 and max(no_ops) <= 30


def test_a_lost_life_ends_the_bootstrap_but_not_the_game():
    game, ends = new_game(adam), []
    for _ in range(2):
        while not game.over:
            if game.step(1)[1]:  # serve, and never move
                ends.append(game.over)
                assert game.state.any(axis=(1, 2)).all()
        game.restart()
    assert ends == [False, False, False, False, True] * 2  # Breakout has five lives
    first = game.state
    game.step(0)
    assert not first[:3].any() and np.array_equal(game.state[:3], first[1:])  # no step is spent on a second reset


def test_fire_is_not_pressed_for_the_agent_and_pong_has_no_lives_to_lose():
    breakout, pong = new_game(adam), new_game(adam, game="pong")
    assert not any(breakout.step(0)[1] or pong.step(0)[1] for _ in range(200))
    assert pong.score < 0


def test_training_rewards_are_clipped_and_scores_are_not():
    game = new_game(adam, game="space_invaders")
    rewards = [game.step(1)[0] for _ in range(250)]
    assert set(rewards) == {0, 1} and game.score >= 5 * sum(rewards)  # the cheapest invader pays 5
    result = evaluate(adam, Always(1, 6), game="space_invaders", eval_e=0, eval_steps=1, max_episode_steps=250)
    assert result["mean_return"] == game.score


def test_atari_games_side_by_side_score_as_they_do_alone():
    settings = {"game": "space_invaders", "max_episode_steps": 1001}
    args, rng = adam.Args(**settings), np.random.default_rng(0)
    games = [adam.Game(args, rng) for _ in range(2)]
    for game in games:
        while not game.over:
            game.step(4)  # move right and fire
    result = evaluate(adam, Always(4, 6), eval_e=0, eval_steps=1001, **settings)
    assert result == {"mean_return": np.mean([game.score for game in games]), "episodes": 2} and games[0].score
