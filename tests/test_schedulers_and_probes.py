import copy
import math

import pytest
import torch
from torch.func import jacrev, vmap
from torch.testing import assert_close

from tests.helpers import build, learnable, minatar, real_batch, rows, schedulers, train, update, weights


def twins(*settings, **common):
    """Networks with the same weights under different settings."""
    built = []
    for own in settings:
        torch.manual_seed(0)
        built.append(build(schedulers, conv_layers=2, sn_layers=(-2, -4), **common, **own))
    return built


def test_sn_is_the_plain_network_with_rescaled_biases_and_output():
    (_, sn, *_), (_, div_out, *_) = twins({"scheduler": "sn"}, {"scheduler": "div-out"})
    product = 1.0
    for sn_layer, plain_layer in zip(sn.layers, div_out.layers, strict=True):
        product *= sn_layer.radius if sn_layer in sn.chosen else 1
        plain_layer.bias.data = sn_layer.bias.data.normal_(std=0.1) * product
    states = real_batch(schedulers).states
    assert product > 2
    assert_close(div_out(states), sn.eval()(states))


def test_with_zero_biases_sn_and_div_out_have_the_same_weight_gradients():
    results = []
    for _, network, target, _ in twins({"scheduler": "sn"}, {"scheduler": "div-out"}, norm_gradient="none"):
        loss, q_values = schedulers.td_loss(network.eval(), target, real_batch(schedulers), 0.99)
        results.append((q_values, torch.autograd.grad(loss, [layer.weight for layer in network.layers])))
    assert_close(*results)


def test_for_a_constant_radius_div_grad_and_mul_eps_take_the_same_steps(monkeypatch):
    built = twins({"scheduler": "div-grad"}, {"scheduler": "mul-eps"}, {"scheduler": "div-out"}, optimizer_eps=0.01)
    monkeypatch.setattr(schedulers.SpectralLayer, "power_iteration", lambda layer: None)
    batch = real_batch(schedulers)
    for args, *parts in built * 10:
        update(schedulers, args, *parts, batch)
    div_grad, mul_eps, div_out = (torch.cat([p.flatten() for p in learnable(parts[1])]) for parts in built)
    assert_close(div_grad, mul_eps, rtol=0, atol=1e-6)
    assert not torch.allclose(div_grad, div_out, rtol=0, atol=1e-4)


@pytest.mark.parametrize("lipschitz", [None, 0.5])
@pytest.mark.parametrize("scheduler", ["div-out", "div-grad", "mul-eps"])
def test_each_scheduler_equals_adam_by_hand_while_the_radii_change(scheduler, lipschitz):
    settings = {"learning_rate": 0.02, "optimizer_eps": 0.01, "lipschitz": lipschitz, "sn_layers": (-2, -3)}
    args, network, target, optimizer = build(schedulers, scheduler=scheduler, **settings)
    _, plain, plain_target, _ = build(minatar, sn_layers=())
    plain.load_state_dict(network.state_dict()), plain_target.load_state_dict(target.state_dict())
    m, v = ([torch.zeros_like(p) for p in learnable(plain)] for _ in range(2))
    batch, products = real_batch(schedulers), []

    def product(net):
        radii = [net.layers[index].radius.item() for index in (-2, -3)]
        return math.prod(radii if lipschitz is None else [max(1, radius / lipschitz) for radius in radii])

    for t in range(1, 9):
        products.append(rho := product(network))
        q, next_q = plain(batch.states)[range(8), batch.actions], plain_target(batch.next_states).detach().amax(1)
        if scheduler == "div-out":
            q, next_q = q / rho, next_q / product(target)
        loss = (q - batch.rewards - 0.99 * ~batch.terminals * next_q).square().mean()
        for i, (p, g) in enumerate(zip(learnable(plain), torch.autograd.grad(loss, learnable(plain)), strict=True)):
            g = g / rho if scheduler == "div-grad" else g
            m[i], v[i] = 0.9 * m[i] + 0.1 * g, 0.999 * v[i] + 0.001 * g**2
            eps = 0.01 * rho if scheduler == "mul-eps" else 0.01
            p.data -= 0.02 * m[i] / (1 - 0.9**t) / ((v[i] / (1 - 0.999**t)).sqrt() + eps)
        update(schedulers, args, network, target, optimizer, batch)
        assert_close(learnable(network), learnable(plain))
    assert max(products) > 1.005 * min(products)


def test_training_takes_the_schedulers_step():
    checkpoint = torch.load(train(schedulers, scheduler="mul-eps", learning_rate=2e-3) / "checkpoint.pt")
    radius = torch.linalg.matrix_norm(checkpoint["network"]["hidden.0.weight"], 2).item()
    assert checkpoint["optimizer"]["param_groups"][0]["eps"] == pytest.approx(3.125e-4 * radius, rel=0.05)


def test_mul_eps_reaches_every_parameter_group():
    args, network, target, _ = build(schedulers, scheduler="mul-eps")
    optimizer = torch.optim.Adam([{"params": [parameter]} for parameter in learnable(network)])
    expected = args.optimizer_eps * network.hidden[0].radius.item()
    update(schedulers, args, network, target, optimizer, real_batch(schedulers))
    assert [group["eps"] for group in optimizer.param_groups] == pytest.approx([expected] * 6)


def test_the_scheduler_script_logs_both_terms_of_adams_denominator():
    folder = train(schedulers, scheduler="mul-eps", sn_layers=(-2, -3), eval_frequency=10)
    state = torch.load(folder / "checkpoint.pt", weights_only=True)["optimizer"]["state"].values()
    v_hat = torch.cat([part["exp_avg_sq"].flatten() for part in state]) / (1 - 0.999**16)  # 16 updates
    product = (weights(folder)["hidden.0.radius"] * weights(folder)["convolutions.0.radius"]).item()
    last = rows(folder)[-1]
    expected = [product, product * 3.125e-4, v_hat.sqrt().median().item()]
    assert [last["radius_product"], last["scaled_eps"], last["median_sqrt_v"]] == pytest.approx(expected, rel=1e-3)


def jacobians(network, states):
    """(states, actions, inputs), by torch.func."""
    return vmap(jacrev(lambda state: network(state[None])[0]))(states.float()).flatten(2)


@pytest.mark.parametrize("kind", ["sum", "each", "max"])
@pytest.mark.parametrize("sn_layers", [(), (-2,)])
def test_each_penalty_adds_the_gradient_that_torch_func_gives(kind, sn_layers):
    args, network, target, optimizer = build(minatar, gradient_penalty=kind, penalty_coef=0.3, sn_layers=sn_layers)
    batch, reference = real_batch(minatar), copy.deepcopy(network).eval()
    j = jacobians(reference, batch.states)
    slopes = {"sum": j.sum(1), "each": j, "max": j[range(8), reference(batch.states).argmax(1)]}[kind]
    (minatar.td_loss(reference, target, batch, 0.99)[0] + 0.3 * slopes.norm(dim=-1).mean()).backward()
    update(minatar, args, network.eval(), target, optimizer, batch)
    assert_close([p.grad for p in learnable(network)], [p.grad for p in learnable(reference)])


def test_batch_norm_follows_each_relu_and_only_the_loss_uses_batch_statistics():
    args, network, target, optimizer = build(minatar, batch_norm=True, conv_layers=2, sn_layers=())
    kinds = [type(module).__name__ for module in [*network.convolutions, *network.hidden]]
    assert kinds == ["SpectralConv2d", "ReLU", "BatchNorm2d"] * 2 + ["SpectralLinear", "ReLU", "BatchNorm1d"]
    batch = real_batch(minatar)
    mean = network.convolutions[:2](batch.states.float().permute(0, 3, 1, 2)).mean((0, 2, 3))
    expected, _ = minatar.td_loss(copy.deepcopy(network).train(), copy.deepcopy(target).train(), batch, 0.99)
    assert_close(update(minatar, args, network, target, optimizer, batch)[0], expected)
    assert_close(network.convolutions[2].running_mean, 0.1 * mean)
    assert_close(network(batch.states[:1]), network(batch.states)[:1])


def test_the_probes_equal_torch_func_and_an_svd_of_the_raw_weights():
    network, states = build(minatar)[1], real_batch(minatar, size=300).states
    for layer in network.layers[-2:]:  # one is normalised, one is not
        layer.weight.data.normal_()
    probes = minatar.probe(network, states)
    network.eval().layers[-2].power_iteration(200)
    assert probes["jacobian_norm"] == pytest.approx(jacobians(network, states).norm(dim=2).max().item(), rel=1e-4)
    for index in (-1, -2):
        expected = torch.linalg.matrix_norm(network.layers[index].weight, 2).item()
        assert probes[f"radius_{index}"] == pytest.approx(expected, rel=1e-2)
    entering = []
    network.output.register_forward_pre_hook(lambda _, x: entering.append(x[0].detach()))
    network(states)
    assert probes["effective_rank"] == minatar.effective_rank(entering[0]) > 1


@pytest.mark.parametrize(
    ("spectrum", "rank"), [([1] * 10, 10), ([100, 0.5, 0.4], 1), ([90, 8, 1.5, 0.5], 3), ([5, 5, 0, 0], 2), ([0, 0], 0)]
)
def test_effective_rank_of_a_known_spectrum(spectrum, rank):
    left, right = (torch.linalg.qr(torch.randn(size, len(spectrum))).Q for size in (40, 12))
    assert minatar.effective_rank(left * torch.tensor(spectrum) @ right.T) == rank
