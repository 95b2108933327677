"""The GPU path: always on a simulated accelerator, and on CUDA where there is one."""

import json

import pytest
import torch
from torch.testing import assert_close

from tests.helpers import (
    adam,
    build,
    c51,
    each_script,
    minatar,
    real_batch,
    rmsprop,
    rows,
    schedulers,
    start,
    train,
    weights,
)

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
EVERY_LAYER = {"sn_layers": [-1, -2, -3], "norm_gradient": "all", "lipschitz": 1.0}
PARTS = {
    minatar: [
        {},
        EVERY_LAYER | {"optimizer": "rmsprop"},
        {"batch_norm": True, "optimizer": "sgd"},
        *({"gradient_penalty": of} for of in ("sum", "each", "max")),
    ],
    schedulers: [{"scheduler": name, "sn_layers": [-2, -3]} for name in ("div-out", "div-grad", "mul-eps", "sn")],
    adam: [EVERY_LAYER],
    rmsprop: [{}],
    c51: [{}],
}


@pytest.mark.parametrize("scripts", [(minatar, schedulers), (adam, rmsprop, c51)], ids=["MinAtar", "Atari"])
def test_a_run_that_moves_between_devices_equals_one_on_the_cpu_and_hardly_waits(scripts):
    cases = [(script.SCRIPT, settings) for script in scripts for settings in PARTS[script]]
    process = start("-m", "tests.on_pretend_device", json.dumps(cases))
    out, err = process.communicate()
    assert process.returncode == 0, err
    expected = [{"act": 0, "update": int(settings.get("scheduler") == "mul-eps")} for _, settings in cases]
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
