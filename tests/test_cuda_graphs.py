"""A run with CUDA graphs equals one without, also after a reader's edits. Simulated, and on CUDA where there is one."""

import pytest
import torch

from tests import pretend_graphs
from tests.helpers import PARTS, assert_identical, curves, edited, minatar, needs_cuda, train, weights

STEP = "                    optimizer.step()\n"
BACKWARD = "    loss.backward()\n"
ADAM = "torch.optim.Adam(parameters, args.learning_rate, eps=args.optimizer_eps, fused=True)"


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_cuda)])
def compare(request, monkeypatch):
    """Trains with graphs and without. Returns how many of the 16 updates, and how many actions, were replays."""
    if request.param == "cpu":
        pretend_graphs.install(monkeypatch)

    def compare(script, **settings):
        made, replayed, replay = [], [], torch.cuda.CUDAGraph.replay
        monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replayed.append(graph) or replay(graph))
        settings |= {"device": request.param, "exploration_steps": 30, "eval_steps": 30 * (script is minatar)}
        if request.param == "cpu":
            monkeypatch.setattr(script, "graphed", lambda function, device: script.CudaGraph(function))
        graphed = script.graphed
        monkeypatch.setattr(script, "graphed", lambda *given: made.append(graphed(*given)) or made[-1])
        train(script, run_dir="graphs", **settings)
        monkeypatch.setattr(script, "graphed", lambda function, device: function)
        train(script, run_dir="plain", **settings)
        assert_identical(weights("graphs"), weights("plain"))
        assert curves("graphs") | {"charts/SPS": 0} == curves("plain") | {"charts/SPS": 0}
        policy, gradient = made
        return replayed.count(gradient.graph), replayed.count(policy.graph)

    return compare


@pytest.mark.parametrize(
    ("script", "settings"),
    [(script, settings) for script in PARTS for settings in PARTS[script]],
    ids=lambda value: getattr(value, "SCRIPT", str(value)),
)
def test_all_but_the_first_call_are_replays_and_the_run_is_the_same(compare, script, settings):
    updates, actions = compare(script, **settings)
    assert updates == 15 and actions > 40


def after_step(*lines):
    return [(STEP, STEP + "".join(f"{20 * ' '}{line}\n" for line in lines))]


EDITS = {  # each with the number of updates that can still be replays
    "another optimiser": (15, [(ADAM, "torch.optim.Adagrad(parameters, 0.01, lr_decay=0.1)")]),
    "a learning rate schedule": (15, after_step("optimizer.param_groups[0]['lr'] *= 0.8")),
    "zero_grad after the step": (15, [("    optimizer.zero_grad()\n", ""), *after_step("optimizer.zero_grad()")]),
    "gradient clipping": (15, [(BACKWARD, BACKWARD + "    nn.utils.clip_grad_norm_(network.parameters(), 0.01)\n")]),
    "a branch on the loss": (0, [(BACKWARD, "    (loss if loss.item() < 0.01 else 3 * loss).backward()\n")]),
    "a schedule for a setting": (0, after_step("args.gamma *= 0.9")),
    "the step as an argument": (
        0,
        [
            ("batch: Batch\n) ->", "batch: Batch, step: int\n) ->"),
            (BACKWARD, "    (loss / step).backward()\n"),
            ("optimizer, batch))", "optimizer, batch, step))"),
        ],
    ),
    "a growing batch": (5, [("sample(args.batch_size,", "sample(args.batch_size + (step > 40),")]),
    "SN turned off midway": (5, after_step("network.layers[-2].normalise = step < 40")),
    "a new target": (2, [("target.load_state_dict(network.state_dict())", "target = copy.deepcopy(network)")]),
    "a new output layer": (
        5,
        after_step("if step == 40:", "    network.output = SpectralLinear(16, 6).to(args.device)"),
    ),
}


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_does_what_it_would_without_graphs(compare, name):
    replays, replacements = EDITS[name]
    assert compare(edited("mine.py", *replacements))[0] == replays
