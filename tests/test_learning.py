"""The network, the losses, the update and the training loop."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from tests.helpers import (
    ATARI,
    adam,
    assert_identical,
    build,
    c51,
    curves,
    each_script,
    learnable,
    minatar,
    real_batch,
    rmsprop,
    rows,
    schedulers,
    state_of,
    train,
    update,
    weights,
)

SHARED = {"gamma": 0.99, "batch_size": 32, "train_frequency": 4, "learning_rate": 0.00025, "start_e": 1}
SHARED |= {"eval_steps": 125_000, "max_episode_steps": 27_000, "sn_layers": (-2,), "game": "breakout"}
SHARED |= {"norm_gradient": "linear", "lipschitz": None}
NAMES = "total_timesteps end_e exploration_steps learning_starts buffer_size target_network_frequency optimizer_eps"
NAMES += " eval_frequency eval_e"
PUBLISHED = {
    minatar: (5e6, 0.01, 250e3, 5e3, 1e5, 4000, 0.0003125, 100e3, 0.001),  # Table 2
    schedulers: (5e6, 0.01, 250e3, 5e3, 1e5, 4000, 0.0003125, 100e3, 0.001),
    adam: (50e6, 0.01, 250e3, 20e3, 1e6, 8000, 0.0003125, 250e3, 0.001),  # Table 7
    rmsprop: (50e6, 0.1, 1e6, 50e3, 1e6, 10_000, 0.01, 250e3, 0.05),  # the authors' configurations
    c51: (50e6, 0.01, 1e6, 50e3, 1e6, 10_000, 0.0003125, 250e3, 0.001),
}


@each_script()
def test_defaults_are_the_papers(script):
    expected = SHARED | dict(zip(NAMES.split(), PUBLISHED[script], strict=True))
    expected |= {"n_atoms": 51, "v_min": -10, "v_max": 10} if script is c51 else {}
    expected |= {} if script in ATARI else {"conv_layers": 1, "conv_width": 24, "fc_width": 128}
    assert {name: getattr(script.Args(), name) for name in expected} == expected


def test_epsilon_is_one_through_the_warm_up_then_falls_linearly():
    steps = [1, 5_000, 127_500, 250_000, 4_000_000]
    assert [minatar.exploration(minatar.Args(), step) for step in steps] == pytest.approx([1, 1, 0.505, 0.01, 0.01])


def test_layers_are_counted_from_the_output_and_start_as_xavier():
    network = build(minatar, conv_layers=3, conv_width=16, sn_layers=(-1, -4))[1]
    assert [layer.normalise for layer in network.layers] == [False, True, False, False, True]
    assert network.layers[-1] is network.output
    for layer in network.layers:
        bound = (6 / ((layer.weight.shape[0] + layer.weight.shape[1]) * layer.weight[0, 0].numel())) ** 0.5
        assert 0.9 * bound < layer.weight.abs().max() <= bound and not layer.bias.any()


def slow_network(script, args, state, names, x, iterates):
    """The network from its `state_dict`, in plain functions on W / ρ."""
    x, strides = (x / 255, [4, 2, 1]) if script in ATARI else (x.float().permute(0, 3, 1, 2), [1] * 4)
    for i, name in enumerate(names):
        weight, index = state[f"{name}.weight"], i - len(names)

        def apply(x, weight, bias=None, i=i):
            return F.linear(x, weight, bias) if weight.ndim == 2 else F.conv2d(x, weight, bias, strides[i])

        if index in args.sn_layers:
            u, v = state[f"{name}.u"], state[f"{name}.v"]
            if iterates:
                matrix_free = v.clone().requires_grad_()
                [v] = torch.autograd.grad((u * apply(matrix_free, weight.detach())).sum(), matrix_free)  # Aᵀu
                v = v / v.norm()
                u = apply(v, weight.detach()) / apply(v, weight.detach()).norm()
                state[f"{name}.u"], state[f"{name}.v"] = u, v
            radius = (u * apply(v, weight)).sum() if iterates else state[f"{name}.radius"]
            flows = args.norm_gradient == "all" or (args.norm_gradient == "linear" and weight.ndim == 2)
            weight = weight / (radius if flows else radius.detach())
        x = apply(x.permute(0, 2, 3, 1).flatten(1) if index == -2 else x, weight, state[f"{name}.bias"])
        x = x.relu() if index < -1 else x
    return x


def slow_projection(values, probabilities, atoms):
    """Algorithm 1 of Bellemare et al. (2017), with the case of an exact hit."""
    low, high, result = float(atoms[0]), float(atoms[-1]), torch.zeros(len(atoms))
    for value, probability in zip(values.tolist(), probabilities.tolist(), strict=True):
        position = (min(max(value, low), high) - low) / (high - low) * (len(atoms) - 1)
        below, above = int(np.floor(position)), int(np.ceil(position))
        if below == above:
            result[below] += probability
        else:
            result[below] += probability * (above - position)
            result[above] += probability * (position - below)
    return result


def slow_loss(script, output, next_output, action, reward, discount):
    if script is c51:
        atoms, next_distributions = torch.linspace(-10, 10, 51), next_output.view(-1, 51).softmax(1)
        greedy = max(next_distributions, key=lambda distribution: distribution @ atoms)
        return -slow_projection(reward + discount * atoms, greedy, atoms) @ output.view(-1, 51)[action].log_softmax(0)
    error = (output[action] - reward - discount * next_output.max()).abs()
    return error**2 if script is minatar else error**2 / 2 if error < 1 else error - 0.5


@pytest.mark.parametrize(
    ("script", "settings"),
    [
        (minatar, {"sn_layers": ()}),
        (minatar, {"sn_layers": (-2, -3), "conv_layers": 2}),
        (minatar, {"sn_layers": (-1, -3), "norm_gradient": "all"}),
        (minatar, {"norm_gradient": "none"}),
        (minatar, {"optimizer": "sgd", "learning_rate": 0.01}),
        (minatar, {"optimizer": "rmsprop"}),
        (adam, {"sn_layers": (-2, -4)}),
        (adam, {"sn_layers": ()}),
        (rmsprop, {}),
        (c51, {}),
    ],
    ids=lambda value: getattr(value, "SCRIPT", str(value)),
)
def test_one_update_equals_a_slow_obvious_one(script, settings):
    args, network, target, optimizer = build(script, **settings)
    batch = real_batch(script)
    batch.rewards[0] = 3  # beyond the quadratic part of Smooth L1
    names = [name for name, module in network.named_modules() if module in network.layers]
    for layer in network.layers:  # so that one power iteration differs from none, and from two
        layer.u.copy_(F.normalize(torch.randn(layer.u.numel()), dim=0).view_as(layer.u))
    state, target_state = state_of(network), state_of(target)
    parameters = {name: state[name].requires_grad_() for name, p in network.named_parameters() if p.requires_grad}
    outputs = slow_network(script, args, state, names, batch.states, iterates=True)
    next_outputs = slow_network(script, args, target_state, names, batch.next_states, iterates=False)
    transitions = zip(outputs, next_outputs, batch.actions, batch.rewards, 0.99 * ~batch.terminals, strict=True)
    loss = sum(slow_loss(script, *transition) for transition in transitions) / len(outputs)
    loss.backward()

    for parameter in learnable(network):
        parameter.grad = torch.ones_like(parameter)  # left over from an earlier update
    assert_close(update(script, args, network, target, optimizer, batch)[0], loss)
    kind = settings.get("optimizer", "rmsprop" if script is rmsprop else "adam")
    for name, before in parameters.items():
        g, eps = before.grad, args.optimizer_eps
        step = {"sgd": g, "adam": g / (g.abs() + eps), "rmsprop": g / ((0.05 * g**2 - (0.05 * g) ** 2).sqrt() + eps)}
        assert_close(network.get_parameter(name), before - args.learning_rate * step[kind], rtol=0, atol=1e-6)
    assert_identical(target.state_dict(), target_state)
    vectors = [name for name in state if name.endswith((".u", ".v"))]  # exactly one iteration, in the chosen layers
    assert_close([network.get_parameter(name) for name in vectors], [state[name] for name in vectors])


@given(reward=st.sampled_from([0.0, 0.4, 1.0, -1.0, 0.37, 25.0, -25.0]), gamma=st.sampled_from([0.0, 0.5, 0.99, 1.0]))
def test_the_projection_equals_a_plain_loop_and_loses_no_mass(reward, gamma):
    atoms, probabilities = torch.linspace(-10, 10, 51), torch.randn(51).softmax(0)
    values = reward + gamma * atoms
    [projected] = c51.project(values[None], probabilities[None], atoms)
    assert_close(projected, slow_projection(values, probabilities, atoms))
    assert projected.sum().item() == pytest.approx(1, abs=1e-5)
    assert_close(projected @ atoms, probabilities @ values.clamp(-10, 10))


@each_script()
def test_the_loss_finds_the_values_of_a_two_step_game(script):
    """The first state pays 0.5 and leads to the second, which ends the game and pays 1 for action 0, else 0."""
    settings = {"n_atoms": 5, "v_min": -0.5, "v_max": 1.5} if script is c51 else {}
    _, network, target, _ = build(script, **settings)
    for net in (network, target):  # the two states have one feature each, which makes the network a table
        net.features = lambda states, net=net: F.one_hot(states, net.output.in_features).float()
    optimizer = torch.optim.SGD(learnable(network.output), lr=3 if script is c51 else 0.3)
    states, actions, rewards = torch.tensor([0, 1]), torch.tensor([0, 0, 1]), torch.tensor([0.5, 1, 0])
    batch = script.Batch(states[[0, 1, 1]], actions, rewards, states[[1, 0, 0]], torch.tensor([False, True, True]))
    for step in range(600):
        if step % 100 == 0:
            target.load_state_dict(network.state_dict())
        optimizer.zero_grad()
        script.td_loss(network, target, batch, 0.5)[0].backward()
        optimizer.step()
    with torch.no_grad():
        q = network(states)
    assert_close(q[[0, 1, 1], actions], torch.tensor([0.5 + 0.5 * 1, 1, 0]), rtol=0, atol=0.01)


@pytest.mark.parametrize("settings", [{"sn_layers": (-2, -3)}, {"batch_norm": True}])
def test_the_target_is_copied_whole_and_on_its_own_period(monkeypatch, settings):
    copies, updates, states = [], [], real_batch(minatar).states
    original, log = minatar.backpropagate, minatar.RunFolder.log_progress
    monkeypatch.setattr(minatar, "backpropagate", lambda *arguments: updates.append(None) or original(*arguments))

    def compare(run, step, epsilon):
        with torch.no_grad():
            copies.append(
                (step, torch.equal(*(copy.deepcopy(run.parts[x]).eval()(states) for x in ("target", "network"))))
            )
        log(run, step, epsilon)

    monkeypatch.setattr(minatar.RunFolder, "log_progress", compare)
    train(minatar, total_timesteps=2002, eval_frequency=1001, target_network_frequency=1001, eval_steps=0, **settings)
    assert copies == [(1000, False), (1001, True), (2000, False), (2002, True)]
    assert len(updates) == (2000 - 16) // 4


def test_training_follows_the_schedule_of_epsilon(monkeypatch):
    act, used = minatar.act, []
    monkeypatch.setattr(minatar, "act", lambda n, s, epsilon, *rest: used.append(epsilon) or act(n, s, epsilon, *rest))
    folder = train(minatar, eval_steps=0)
    assert used == pytest.approx(np.interp(range(1, 81), [16, 60], [1, 0.01]))
    assert curves(folder)["charts/epsilon"] == [(40, pytest.approx(0.46)), (80, pytest.approx(0.01))]


def test_acting_is_greedy_but_for_a_share_epsilon():
    network, states = build(minatar)[1], real_batch(minatar, size=3000).states
    actions = minatar.act(network, states.numpy(), 0.3, np.random.default_rng(0), "cpu")
    assert (torch.tensor(actions) != network(states).argmax(1)).float().mean() == pytest.approx(0.3 * 5 / 6, abs=0.03)
    assert set(actions) == set(range(6))


@pytest.mark.parametrize(("script", "settings"), [(minatar, {"batch_norm": True}), (schedulers, {}), (c51, {})])
def test_acting_evaluating_and_probing_change_no_state(script, settings):
    args, network, target, optimizer = build(script, sn_layers=(-2, -3), **settings)
    batch, rng = real_batch(script), np.random.default_rng(0)
    update(script, args, network, target, optimizer, batch)
    before, gradients = state_of(network), copy.deepcopy([p.grad for p in learnable(network)])
    script.act(network, batch.states.numpy(), 0, rng, "cpu")
    script.evaluate(args, network, rng)
    script.probe(network, batch.states)
    assert_identical((network.state_dict(), [p.grad for p in learnable(network)]), (before, gradients))


def test_a_seed_decides_the_run_and_evaluation_does_not():
    first, again, other = train(minatar), train(minatar, run_dir="again"), train(minatar, run_dir="other", seed=2)
    assert rows(first) == rows(again) != rows(other)
    for eval_steps in (0, 2500):
        assert_identical(weights(train(minatar, run_dir=f"eval{eval_steps}", eval_steps=eval_steps)), weights(first))


def test_the_probes_have_a_random_stream_of_their_own(monkeypatch):
    """Otherwise their 2,048 draws would decide the evaluation's games."""
    sample, streams, evaluate = minatar.ReplayBuffer.sample, {}, minatar.evaluate

    def sampling(replay, size, rng, device):
        streams["probes" if size == 2048 else "training"] = rng
        return sample(replay, size, rng, device)

    monkeypatch.setattr(minatar.ReplayBuffer, "sample", sampling)
    monkeypatch.setattr(minatar, "evaluate", lambda *given: streams.update(evaluation=given[2]) or evaluate(*given))
    train(minatar, total_timesteps=40)
    assert len({stream.bit_generator.seed_seq.generate_state(1)[0] for stream in streams.values()}) == 3


def test_no_two_seeds_periods_or_purposes_share_a_stream(monkeypatch):
    draws, game = [], minatar.Game.__init__

    def recorded(self, args, rng):
        draws.append(copy.deepcopy(rng).random())
        game(self, args, rng)

    monkeypatch.setattr(minatar.Game, "__init__", recorded)
    for seed in (0, 1, 2):
        train(minatar, seed=seed, run_dir=f"run{seed}", eval_steps=2000, eval_frequency=1, total_timesteps=2)
    assert len(set(draws)) == len(draws) == 3 * (1 + 2 * 3)
