"""The GPU path: always on a simulated accelerator, and on CUDA where there is one."""

import json

import pytest
from torch.testing import assert_close

from tests.helpers import (
    PARTS,
    adam,
    assert_identical,
    build,
    c51,
    each_script,
    minatar,
    needs_cuda,
    real_batch,
    rmsprop,
    rows,
    schedulers,
    start,
    train,
    weights,
)


@pytest.mark.parametrize("scripts", [(minatar, schedulers), (adam, rmsprop, c51)], ids=["MinAtar", "Atari"])
def test_a_run_that_moves_between_devices_equals_one_on_the_cpu_and_hardly_waits(scripts):
    cases = [(script.SCRIPT, settings) for script in scripts for settings in PARTS[script]]
    process = start("-m", "tests.on_pretend_device", json.dumps(cases))
    out, err = process.communicate()
    assert process.returncode == 0, err
    expected = [{"act": 0, "backpropagate": 0} for _ in cases]
    for waits, (name, settings) in zip(expected, cases, strict=True):
        if name == schedulers.SCRIPT:
            waits["scheduled_step"] = int(settings["scheduler"] == "mul-eps")
    assert json.loads(out.splitlines()[-1]) == expected


@needs_cuda
@each_script()
def test_a_run_moves_to_the_gpu_and_back(script):
    for total, device in [(40, "cpu"), (80, "cuda"), (120, "cpu")]:
        folder = train(script, total_timesteps=total, device=device)
        assert all(tensor.is_cpu and tensor.isfinite().all() for tensor in weights(folder).values())
    assert [row["step"] for row in rows(folder)] == [40, 80, 120]


@needs_cuda
@each_script()
def test_the_gpu_computes_the_loss_of_the_cpu(script):
    _, network, target, _ = build(script, sn_layers=(-2, -3))
    batch = real_batch(script)
    expected = script.td_loss(network, target, batch, 0.99)[0]
    actual = script.td_loss(network.cuda(), target.cuda(), script.Batch(*(x.cuda() for x in batch)), 0.99)[0]
    assert_close(actual.cpu(), expected, rtol=1e-2, atol=0)  # cuDNN may use TF32


@needs_cuda
@each_script()
def test_on_the_gpu_a_resumed_run_equals_one_left_alone(script):
    settings = {"device": "cuda", "sn_layers": (-2, -3), "batch_size": 32}
    alone = train(script, run_dir="alone", **settings)
    train(script, total_timesteps=40, **settings)
    resumed = train(script, **settings)
    assert_identical(weights(resumed), weights(alone))
    assert rows(resumed) == rows(alone)
