"""What `test_devices.py` runs in a process of its own, since the simulated accelerator changes all of PyTorch."""

import json
import sys

import torch

from tests import pretend_device
from tests.helpers import ATARI, SCRIPTS, assert_identical, rows, schedulers, toy, weights

TOY = {"eval_frequency": 12, "learning_starts": 4, "exploration_steps": 16, "target_network_frequency": 10}
TOY |= {"eval_steps": 3, "max_episode_steps": 3, "buffer_size": 20, "batch_size": 2}


def shorten(script):
    """The simulation is slow, and the number of iterations or of probed states decides no tensor's device."""
    iterate, probe, check = script.SpectralLayer.power_iteration, script.probe, script.check
    script.SpectralLayer.power_iteration = lambda layer, iterations=1: iterate(layer, min(iterations, 2))
    script.probe = lambda network, states: probe(network, states[:4])
    script.check = lambda args: check(script.replace(args, device="cpu"))


def count_waits(script, name, counts, when=lambda *arguments: True):
    function = getattr(script, name)

    def counted(*arguments):
        before = pretend_device.WAITS.total()
        result = function(*arguments)
        if when(*arguments):
            counts[name] = max(counts.get(name, 0), pretend_device.WAITS.total() - before)
        return result

    setattr(script, name, counted)


def moved(script, settings, folder):
    for total, device in [(12, "pretend"), (24, "cpu"), (36, "pretend")]:
        script.train(script.Args(**toy(script, **TOY | settings, total_timesteps=total, device=device, run_dir=folder)))
        assert all(type(tensor) is torch.Tensor and tensor.is_cpu for tensor in weights(folder).values())
    script.train(script.Args(**toy(script, **TOY | settings, total_timesteps=36, run_dir=f"{folder} alone")))
    assert_identical(weights(folder), weights(f"{folder} alone"))
    assert rows(folder) == rows(f"{folder} alone")


if __name__ == "__main__":
    scripts, waits, results = {script.SCRIPT: script for script in SCRIPTS}, {}, []
    for script in SCRIPTS:
        shorten(script)
        count_waits(script, "backpropagate", waits)
        count_waits(script, "act", waits, when=lambda network, states, epsilon, *rest: epsilon == 1)
    for script in ATARI:
        script.LargeLinear.on_amd = False  # or the CPU would round unlike the device
    count_waits(schedulers, "scheduled_step", waits)
    for number, (name, settings) in enumerate(json.loads(sys.argv[1])):
        waits.clear()
        moved(scripts[name], settings, str(number))
        results.append(dict(waits))
    print(json.dumps(results))
