"""The layers in other people's code, with a swap and nothing else."""

import copy

import pytest
import torch
from stable_baselines3 import DQN, SAC
from torch import nn
from torch.testing import assert_close

from dqn_sn_minatar import SpectralConv2d, SpectralLinear
from tests.helpers import adam, operator_norm

ONE = pytest.approx(1, abs=0.05)
IMAGE = (3, 10, 10)


def small_network():
    """As anyone would write it with nn.Conv2d and nn.Linear."""
    convolution = SpectralConv2d(3, 4, 3, padding="same")
    return nn.Sequential(convolution, nn.ReLU(), nn.Flatten(), SpectralLinear(400, 16), nn.ReLU(), nn.Linear(16, 2))


def norms(network):
    return [operator_norm(network[0], IMAGE), operator_norm(network[3])]


def learn(network, steps, after_step=lambda step: None, rate=1e-3):
    optimizer = torch.optim.Adam(network.parameters(), rate)
    for step in range(1, steps + 1):
        states = torch.rand(16, *IMAGE)
        loss = (network(states) - 20 * states.mean((1, 2, 3))[:, None]).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        after_step(step)


@pytest.mark.parametrize(("period", "tau"), [(100, 1.0), (1, 0.02)], ids=["hard", "Polyak"])
def test_a_target_that_follows_through_parameters_is_normalised_too(period, tau):
    network = small_network()
    target, first = copy.deepcopy(network), network[3].radius.item()

    def follow(step):
        if step % period == 0:
            for theirs, ours in zip(target.parameters(), network.parameters(), strict=True):
                theirs.data.copy_(tau * ours.data + (1 - tau) * theirs.data)

    learn(network, 300, follow)
    assert norms(network) + norms(target) == [ONE] * 4
    assert torch.linalg.matrix_norm(target[3].weight, 2) > 1.5 * first  # a radius left behind would show


@pytest.mark.parametrize(
    ("agent", "game", "steps", "settings"),
    [
        (DQN, "CartPole-v1", 1500, {"train_freq": 2, "target_update_interval": 100}),
        (SAC, "Pendulum-v1", 500, {"tau": 0.05, "batch_size": 32}),
    ],
)
def test_in_stable_baselines3_online_and_target_layers_have_norm_one(monkeypatch, agent, game, steps, settings):
    linear = nn.Linear
    with monkeypatch.context() as patch:  # the layer before the output, as if its `create_mlp` were edited
        patch.setattr(nn, "Linear", lambda i, o, **kw: (SpectralLinear if i == o else linear)(i, o, **kw))
        model = agent("MlpPolicy", game, 1e-3, policy_kwargs={"net_arch": [32, 32]}, seed=1, device="cpu", **settings)
    layers = {name: x for name, x in model.policy.named_modules() if isinstance(x, SpectralLinear)}
    first = {name: layer.radius.item() for name, layer in layers.items()}
    model.learn(steps)
    assert [operator_norm(layer) for layer in layers.values()] == [ONE] * (2 if agent is DQN else 5)
    assert max(torch.linalg.matrix_norm(x.weight, 2) / first[n] for n, x in layers.items() if "target" in n) > 1.2


@pytest.mark.parametrize(
    ("kernel", "stride", "size"), [(3, 1, 10), (3, 1, 32), (5, 1, 20), (4, 2, 20), (8, 4, 40), (1, 1, 3)]
)
@pytest.mark.parametrize("blurs", [False, True])
def test_without_its_input_size_a_convolution_is_still_normalised(kernel, stride, size, blurs):
    layer = SpectralConv2d(1, 2, kernel, stride)
    if blurs:  # the kernel whose norm depends most on the image's size
        nn.init.ones_(layer.weight)
        layer.power_iteration(200)
    assert operator_norm(layer, (1, size, size)) == ONE


def orthogonal(network):
    for layer in network[::3]:
        nn.init.orthogonal_(layer.weight, gain=5)


def every_parameter(network):
    for parameter in network.parameters():
        nn.init.xavier_uniform_(parameter) if parameter.ndim in (2, 4) else nn.init.zeros_(parameter)


@pytest.mark.parametrize("initialise", [orthogonal, every_parameter])
def test_ones_own_initialisation_is_normalised_after_a_few_updates(initialise):
    network = small_network()
    initialise(network)
    with torch.no_grad():
        assert network(torch.rand(2, *IMAGE)).isfinite().all()
    learn(network, 50, rate=1e-5)
    assert norms(network) == [ONE] * 2


@pytest.mark.parametrize("garbage", [0, 1e-30, 1e30, torch.nan, torch.inf])
def test_a_layer_built_on_meta_and_filled_later_is_normalised(garbage):
    with torch.device("meta"):
        network = small_network()
    for parameter in network.to_empty(device="cpu").parameters():
        parameter.data.fill_(garbage)
    for index in (0, 3, 5):
        network[index].reset_parameters()
    learn(network, 50, rate=1e-5)
    assert norms(network) == [ONE] * 2


def test_freezing_and_thawing_all_parameters_trains_only_the_weights():
    network = small_network().requires_grad_(False).requires_grad_(True)
    learn(network, 3)
    network.eval()(torch.rand(2, *IMAGE)).sum().backward()
    assert {name[2:] for name, p in network.named_parameters() if p.grad is not None} == {"weight", "bias"}


def atari_network():
    network = adam.QNetwork(adam.Args(sn_layers=(-2, -3)), (4, 84, 84), 4)
    network.hidden[0].on_amd = True  # the unusual way, whichever processor runs the test
    return network, torch.randint(256, (2, 4, 84, 84)).byte()


each_network = pytest.mark.parametrize("make", [lambda: (small_network(), torch.rand(2, *IMAGE)), atari_network])


@each_network
def test_under_autocast_outputs_and_gradients_stay_close(make):
    network, states = make()
    results = []
    for enabled in (False, True):
        with torch.autocast("cpu", enabled=enabled):
            outputs = network(states)
        weights = [module.weight for module in network.modules() if getattr(module, "normalise", False)]
        results.append((outputs.float(), *torch.autograd.grad(outputs.sum(), weights)))
    for exact, rounded in zip(*results, strict=True):
        assert (exact - rounded).norm() < 0.2 * exact.norm()


@each_network
@pytest.mark.parametrize("training", [False, True])
def test_a_network_can_be_exported(make, training):
    network, states = make()
    exported = torch.export.export(network.train(training), (states,))
    assert_close(exported.module()(states), network(states), rtol=1e-3, atol=1e-4)
