"""That the benchmark compares like with like. No test here depends on a time."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch.nn.utils.parametrize import is_parametrized

from tests.helpers import ROOT
from tools.benchmark import ours, peer
from tools.benchmark.__main__ import Options, benchmark
from tools.benchmark.cases import LARGEST, Case
from tools.benchmark.report import time_report
from tools.scripts import ADAM, MINATAR, RMSPROP, build, load


@pytest.mark.parametrize(
    "case",
    [
        Case("", MINATAR, settings=LARGEST | {"game": "seaquest", "sn_layers": (-2, -4)}),
        Case("", MINATAR, settings={"optimizer": "rmsprop", "batch_norm": True}),
        Case("", ADAM, settings={"sn_layers": ()}),
        Case("", RMSPROP),
    ],
)
def test_the_peer_has_our_network_layers_and_optimiser(case):
    args = replace(case.args(), buffer_size=100, threads=1)
    _, network = build(load(case.script), args)
    model = peer.make_model(case.script, args)
    assert [(x.weight.shape, is_parametrized(x)) for x in model.q_net.modules() if hasattr(x, "bias")] == [
        (x.weight.shape, getattr(x, "normalise", False)) for x in network.modules() if hasattr(x, "bias")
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


def test_the_timed_report_is_one_of_all_the_runs(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    time_report(Path(), setups=1, evaluations=1)
    assert (
        Path("report/report.md")
        .read_text(encoding="utf-8")
        .startswith("# Report\n\n80 runs, listed in [runs.csv](runs.csv).\n")
    )


def test_a_device_that_the_machine_lacks_is_refused():
    with pytest.raises(SystemExit, match="--device must be"):
        benchmark(Options(device="cuda:99"))


def test_the_table_has_a_full_row_for_the_chosen_case(capsys):
    benchmark(Options(("SMALLEST", "training"), laps=1))
    header, _, row = (line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines())
    cells = dict(zip(header, row, strict=True))
    own, rival = (float(cells[name].replace(",", "")) for name in ("ours", "rival"))
    assert float(cells["ratio"].strip("*")) == pytest.approx(own / rival, rel=0.03)
