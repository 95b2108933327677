"""That the benchmark compares like with like. No test here depends on a time."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch.nn.utils.parametrize import is_parametrized

from tools import benchmark
from tools.scripts import ADAM, MINATAR, RMSPROP, load
from tools.speed import ours, peer
from tools.speed.cases import LARGEST, Case


@pytest.mark.parametrize(
    "case",
    [
        Case("", MINATAR, settings=LARGEST | {"game": "seaquest", "sn_layers": (-2, -4)}),
        Case("", ADAM, settings={"sn_layers": ()}),
        Case("", RMSPROP),
    ],
)
def test_the_peer_has_our_network_layers_and_optimiser(case):
    args = replace(case.args(), buffer_size=100, threads=1)
    network, _ = ours.make_network(load(case.script), args)
    model = peer.make_model(case.script, args)
    layers = [module for module in model.q_net.modules() if hasattr(module, "bias")]
    assert [(x.weight.shape, is_parametrized(x)) for x in layers] == [
        (x.weight.shape, x.normalise) for x in network.layers
    ]
    optimizer, theirs = load(case.script).make_optimizer(args, network), model.policy.optimizer
    assert type(theirs) is type(optimizer)
    assert {name: value for name, value in theirs.defaults.items() if value != optimizer.defaults[name]}.keys() <= {
        "fused"
    }


@pytest.mark.parametrize("contestant", [ours.training, peer.training])
def test_a_lap_is_as_many_updates_for_both(contestant, monkeypatch):
    script, updates, laps, step = load(MINATAR), [], [], torch.Tensor.backward
    for name in ("exploration", "ReplayBuffer"):  # so that they are put back
        monkeypatch.setattr(script, name, getattr(script, name))
    monkeypatch.setattr(torch.Tensor, "backward", lambda loss: updates.append(step(loss)))
    monkeypatch.setattr(Case, "steps", 100)

    def lap(steps):
        laps.append((steps, len(updates)))
        updates.clear()
        if len(laps) == 2:
            raise StopIteration

    with pytest.raises(StopIteration):
        contestant(Case("", MINATAR, settings={"buffer_size": 2000}, full_replay=True), lap, Path("run"))
    assert laps[1] == (100, 25)


@pytest.mark.parametrize("script, layers", [(MINATAR, 3), (ADAM, 5)])
def test_the_limit_counts_every_layer_of_the_network_and_its_target(script, layers):
    products = ours.products_of_an_update(Case("", script, settings={"sn_layers": (), "threads": 1}))
    names = [func.overloadpacket.__name__ for func, _ in products]
    forward = [name for name in names if name != "mm" and "backward" not in name]  # `mm` is a linear layer's backward
    assert len(forward) == 2 * layers
    assert names.count("convolution_backward") == layers - 2


def test_the_table_has_a_full_row_for_the_chosen_case(capsys):
    benchmark.benchmark(benchmark.Options(("SMALLEST", "training"), laps=1))
    header, _, row = (line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines())
    cells = dict(zip(header, row, strict=True))
    own, rival = (float(cells[name].replace(",", "")) for name in ("ours", "rival"))
    assert float(cells["ratio"].strip("*")) == pytest.approx(own / rival, rel=0.03)
