import copy
import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse.linalg import LinearOperator, svds
from torch import nn
from torch.testing import assert_close

from dqn_sn_minatar import SpectralConv2d, SpectralLinear
from tests.helpers import adam, assert_identical, build, learnable, minatar, state_of


def linear(**options):
    return SpectralLinear(7, 5, dtype=torch.float64, **options)


def convolution(**options):
    return SpectralConv2d(2, 3, 4, stride=2, input_size=(11, 9), dtype=torch.float64, **options)


each_layer = pytest.mark.parametrize("make", [linear, convolution])


def plain(layer, x, weight, bias=None):
    return F.linear(x, weight, bias) if isinstance(layer, nn.Linear) else F.conv2d(x, weight, bias, layer.stride)


def top_singular_value(function, like):
    """Of the explicit matrix, whose rows are the images of the unit vectors."""
    unit_vectors = torch.eye(like.numel(), dtype=like.dtype).view(-1, *like.shape)
    return torch.linalg.svdvals(function(unit_vectors).detach().flatten(1))[0]


def true_radius(layer):
    return top_singular_value(lambda x: plain(layer, x, layer.weight), layer.v)


def inputs(layer, *batch_shape):
    return torch.randn(batch_shape + layer.v.shape, dtype=layer.v.dtype, requires_grad=True)


@each_layer
def test_radius_converges_to_the_top_singular_value_of_the_explicit_matrix(make):
    layer = make()
    assert_close(layer.radius, true_radius(layer), rtol=1e-2, atol=0)
    assert_close(layer.power_iteration(2000), true_radius(layer))


@pytest.mark.filterwarnings("ignore:Using padding=.same.")
@given(
    size=st.tuples(st.integers(7, 11), st.integers(7, 11)),
    options=st.fixed_dictionaries(
        {
            "kernel_size": st.integers(1, 4),
            "stride": st.integers(1, 3),
            "padding": st.sampled_from([0, 1, (2, 0), "valid", "same"]),
            "dilation": st.integers(1, 2),
            "groups": st.integers(1, 2),
            "bias": st.booleans(),
            "padding_mode": st.sampled_from(["zeros", "reflect", "circular"]),
        }
    ),
)
def test_the_adjoint_is_the_transpose_for_any_argument_of_conv2d(size, options):
    options = options | {"stride": 1} if options["padding"] == "same" else options
    layer = SpectralConv2d(2, 4, input_size=size, dtype=torch.float64, **options)
    namesake = nn.Conv2d(2, 4, dtype=torch.float64, **options | {"bias": False})
    namesake.weight = layer.weight
    matrix = namesake(torch.eye(layer.v.numel(), dtype=torch.float64).view(-1, 2, *size)).flatten(1).T
    y = torch.randn_like(layer.u)
    assert_close(layer.adjoint(y).flatten(), matrix.T @ y.flatten())
    x = inputs(layer, 2)
    assert_close(layer(x), namesake(x) / layer.radius + (layer.bias[:, None, None] if options["bias"] else 0))


@each_layer
@pytest.mark.parametrize("norm_gradient", [True, False])
@pytest.mark.parametrize("batch_shape", [(), (1,), (6,)])
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("lipschitz", [None, 0.25, 50.0])
def test_outputs_and_gradients_equal_autograd_on_divided_weights(make, norm_gradient, batch_shape, bias, lipschitz):
    layer = make(norm_gradient=norm_gradient, bias=bias, lipschitz=lipschitz)
    x = inputs(layer, *batch_shape)
    for training in (True, False):
        actual = layer.train(training)(x)
        radius = (layer.u * plain(layer, layer.v, layer.weight)).sum()
        radius = radius if norm_gradient else radius.detach()
        divisor = radius if lipschitz is None else max(1, radius / lipschitz)
        expected = plain(layer, x, layer.weight / divisor, layer.bias)
        assert_close(actual, expected)
        direction, leaves = torch.randn_like(expected), [x, *learnable(layer)]
        assert_close(torch.autograd.grad(actual, leaves, direction), torch.autograd.grad(expected, leaves, direction))
        with torch.no_grad():
            assert_close(layer(x), expected)


@pytest.mark.parametrize("batch_shape", [(), (0,), (1,), (32,), (2, 3)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])  # PyTorch convolves these with different routines
def test_the_large_layer_has_the_outputs_and_gradients_of_the_plain_one(batch_shape, dtype):
    plain, large = (kind(3136, 512, dtype=dtype) for kind in (adam.SpectralLinear, adam.LargeLinear))
    large.load_state_dict(plain.state_dict())
    large.on_amd = True
    x = torch.randn(*batch_shape, 3136, dtype=dtype, requires_grad=True)
    direction = torch.randn(*batch_shape, 512, dtype=dtype)

    def results(layer):
        y = layer(x)
        return y, *torch.autograd.grad(y, [x, *learnable(layer)], direction)

    assert_close(results(large), results(plain), rtol=1e-4, atol=1e-4)
    assert large(x).is_contiguous()


def test_the_linear_layer_agrees_with_pytorch_on_several_batch_dimensions():
    layer, theirs = linear(), nn.Linear(7, 5, dtype=torch.float64)
    theirs.load_state_dict({"weight": layer.weight, "bias": layer.bias})
    nn.utils.parametrizations.spectral_norm(theirs, n_power_iterations=500)
    x = inputs(layer, 2, 3)
    assert_close(layer(x), theirs(x))
    for module in (layer, theirs):
        module(x).square().sum().backward()
    assert_close(layer.weight.grad, theirs.parametrizations.weight.original.grad)


@each_layer
@pytest.mark.parametrize(("radius", "expected"), [(1.5, 1.5), (6.0, 2.0)])
def test_a_relaxed_layer_keeps_its_norm_below_lambda_and_is_capped_above(make, radius, expected):
    layer = make(lipschitz=2.0, bias=False)
    layer.weight.data *= radius / true_radius(layer)
    layer.power_iteration(2000)
    assert top_singular_value(layer, layer.v).item() == pytest.approx(expected)


@each_layer
def test_only_a_pass_that_can_learn_iterates_and_it_does_so_once(make):
    layer = make()
    layer.weight.data.normal_()  # now a power iteration would move u and v
    before, twin, x = state_of(layer), copy.deepcopy(layer), inputs(layer, 2)
    for training, mode in [(True, torch.no_grad), (True, torch.inference_mode), (False, torch.enable_grad)]:
        with mode():
            layer.train(training)(x)
    assert_identical(layer.state_dict(), before)
    layer.train()(x)
    twin.power_iteration()
    assert_identical(layer.state_dict(), twin.state_dict())
    assert not torch.allclose(layer.v, before["v"])


@each_layer
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("norm_gradient", [True, False])
def test_iterating_between_forward_and_backward_leaves_that_passs_gradient(make, training, norm_gradient):
    layer = make(norm_gradient=norm_gradient).train(training)
    layer.weight.data.normal_()
    twin, x = copy.deepcopy(layer), inputs(layer, 2)
    twin(x).square().sum().backward()
    loss = layer(x).square().sum()
    layer.power_iteration()
    layer(x)
    loss.backward()
    assert_close(layer.weight.grad, twin.weight.grad)


@each_layer
def test_a_layer_can_be_built_and_iterated_in_inference_mode(make):
    outside = make()
    with torch.inference_mode():
        inside = make()
    for layer in (outside, inside):
        with torch.inference_mode():
            layer.weight.normal_()
            assert_close(layer.power_iteration(500), true_radius(layer), rtol=1e-2, atol=0)


@each_layer
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_zero_weights_give_no_nan_and_the_radius_recovers(make, dtype):
    layer = make().to(dtype)
    nn.init.zeros_(layer.weight)
    layer.power_iteration(3)
    layer(inputs(layer, 2)).sum().backward()
    with torch.no_grad():
        assert layer(inputs(layer, 2)).isfinite().all() and layer.weight.grad.isfinite().all()
    nn.init.normal_(layer.weight)
    assert layer.power_iteration(500).item() == pytest.approx(true_radius(layer.float()).item(), rel=5e-3)


@each_layer
def test_a_layer_survives_deepcopy_state_dict_and_to(make):
    layer, loaded = make().eval(), make().eval()
    x = inputs(layer, 3)
    expected = layer(x)
    loaded.load_state_dict(layer.state_dict())
    for twin in (copy.deepcopy(layer), loaded, copy.deepcopy(layer).float()):
        for mode in (torch.enable_grad, torch.no_grad):
            with mode():
                assert_close(twin(x.to(twin.weight.dtype)).double(), expected, rtol=1e-5, atol=1e-5)
        assert twin.power_iteration().dtype == twin.weight.dtype


def test_the_radii_are_those_of_the_initial_weights():
    for layer in build(minatar, conv_layers=2, conv_width=24, fc_width=128)[1].layers:
        assert_close(layer.radius, true_radius(layer), rtol=0.02, atol=0)


def test_each_atari_radius_agrees_with_a_sparse_svd():
    layers = build(adam)[1].layers
    for layer, shape in zip(layers, [(4, 84, 84), (32, 20, 20), (64, 9, 9), (3136,), (512,)], strict=True):
        weight = layer.weight.detach()
        out_shape = plain(layer, torch.zeros(shape), weight).shape

        def forward(x, layer=layer, weight=weight, shape=shape):
            return plain(layer, torch.tensor(x).float().view(shape), weight).flatten().numpy()

        def backward(y, layer=layer, weight=weight, shape=out_shape):
            y = torch.tensor(y).float().view(shape)
            return (y @ weight if y.ndim == 1 else F.conv_transpose2d(y, weight, stride=layer.stride)).flatten().numpy()

        operator = LinearOperator((out_shape.numel(), int(np.prod(shape))), forward, backward, dtype=np.float32)
        [expected] = svds(operator, k=1, tol=1e-2, return_singular_vectors=False, random_state=0)
        assert layer.radius.item() == pytest.approx(expected, rel=0.02)


def test_the_radius_stays_within_five_percent_during_real_training(monkeypatch):
    backpropagate, calls, estimates, truths = minatar.backpropagate, itertools.count(), [], []

    def checked(args, network, *rest):
        result = backpropagate(args, network, *rest)
        if next(calls) % 25 == 0:
            estimates.append([layer.radius.item() for layer in network.layers[:-1]])
            truths.append([true_radius(layer).item() for layer in network.layers[:-1]])
        return result

    monkeypatch.setattr(minatar, "backpropagate", checked)
    minatar.train(minatar.Args(sn_layers=(-2, -3), total_timesteps=9000, eval_steps=0))
    assert np.array(estimates) == pytest.approx(np.array(truths), rel=0.05)
    assert np.array(truths[-1]) != pytest.approx(np.array(truths[0]), rel=0.05)  # standing still would not do
