"""Ordinary edits to a copy do what they would do in any PyTorch script."""

import copy

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from tests.helpers import assert_identical, build, edited, learnable, minatar, real_batch, rows, train, update, weights

OUTPUT = "        self.output = SpectralLinear(args.fc_width, n_actions)\n"


def after_three_updates(make_optimizer):
    torch.manual_seed(0)
    args, network, target, _ = build(minatar)
    optimizer, batch = make_optimizer(learnable(network)), real_batch(minatar)
    for _ in range(3):
        update(minatar, args, network, target, optimizer, batch)
    return network.state_dict()


@pytest.mark.parametrize(
    "make_optimizer",
    [
        lambda p: torch.optim.AdamW([{"params": p[:2]}, {"params": p[2:]}], weight_decay=0.5, fused=True),
        lambda p: torch.optim.Adam(p, weight_decay=0.5, decoupled_weight_decay=True, fused=True),
    ],
    ids=["two groups", "decoupled"],
)
def test_other_ways_to_write_adamw_take_its_steps(make_optimizer):
    expected = after_three_updates(lambda p: torch.optim.AdamW(p, weight_decay=0.5))
    assert_close(after_three_updates(make_optimizer), expected)


def test_a_frozen_layer_stays_while_the_rest_trains():
    script = edited("frozen.py", (OUTPUT, OUTPUT + "        self.convolutions.requires_grad_(False)\n"))
    before = weights(train(script, total_timesteps=40))
    after = weights(train(script, total_timesteps=80))
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert {"hidden.0.weight", "output.weight"} < changed and not any("convolutions" in name for name in changed)


def test_float_states_are_stored_as_they_are():
    state = np.array([0.25, -3.5], np.float32)
    replay = minatar.ReplayBuffer(5, state)
    replay.add(state, 1, 0.5, 2 * state, False)
    batch = replay.sample(1, np.random.default_rng(0), "cpu")
    assert_identical((batch.states[0], batch.next_states[0]), (torch.tensor(state), torch.tensor(2 * state)))


def test_double_dqn_beside_the_target_neither_breaks_backward_nor_iterates_again():
    double = "target(batch.next_states).gather(1, network(batch.next_states).argmax(1, keepdim=True)).squeeze(1)"
    script = edited("double.py", ("target(batch.next_states).amax(1)", double))
    _, network, target, _ = build(script)
    network.hidden[0].weight.data.normal_()
    once = copy.deepcopy(network.hidden[0])
    once.power_iteration()
    script.td_loss(network, target, real_batch(minatar), 0.99)[0].backward()
    assert_identical(network.hidden[0].state_dict(), once.state_dict())


def normalised(script, **settings):
    return [name for name, module in build(script, **settings)[1].named_modules() if getattr(module, "normalise", 0)]


def test_a_dueling_head_leaves_sn_on_the_hidden_layer():
    head = "self.output(x := self.features(states)) - self.output(x).mean(1, keepdim=True) + self.value(x)"
    script = edited(
        "dueling.py",
        (OUTPUT, OUTPUT + "        self.value = SpectralLinear(args.fc_width, 1)\n"),
        ("self.output(self.features(states))", head),
    )
    assert normalised(script) == ["hidden.0"] and len(rows(train(script))) == 2


def test_one_more_hidden_layer_is_counted_and_the_first_lines_show_it(capsys):
    more = "        self.hidden.extend([SpectralLinear(args.fc_width, args.fc_width), nn.ReLU()])\n"
    script = edited("deeper.py", (OUTPUT, more + OUTPUT))
    assert normalised(script, sn_layers=(-2, -4)) == ["convolutions.0", "hidden.2"]
    train(script)
    assert [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()[2:4]] == [
        "layer -3: plain SpectralLinear(in_features=256, out_features=16, bias=True)",
        "layer -2: normalised SpectralLinear(in_features=16, out_features=16, bias=True)",
    ]
    with pytest.raises(SystemExit, match="--sn-layers must be from -4 to -1"):
        train(script, sn_layers=(-5,))
