"""The five scripts repeat each other to the letter, except where this file says that they differ."""

import ast
import difflib
import re
import sys
import tomllib
from pathlib import Path

import pytest
import torch

from tests.helpers import ROOT, adam, assert_identical, c51, each_script, minatar, rmsprop, schedulers, train, weights

DIFFERENCES = {
    (minatar, schedulers): "Args QNetwork.__init__ QNetwork.radius_product QNetwork.forward make_optimizer "
    "backpropagate scheduled_step probe_adam train check RunFolder.resume",
    (minatar, adam): "LargeLinear LargeLinear.linear_map "
    "GAMES Args QNetwork QNetwork.__init__ QNetwork.features ReplayBuffer ReplayBuffer.__init__ "
    "ReplayBuffer.add ReplayBuffer.append ReplayBuffer.sample Game Game.__init__ Game.restart Game.step Game.receive "
    "td_loss gradient_norms make_optimizer backpropagate train evaluate probe check RunFolder.publish",
    (adam, rmsprop): "Args make_optimizer",
    (adam, c51): "Args QNetwork.__init__ QNetwork.logits QNetwork.forward project td_loss check",
}
LINES = [  # where a long function differs, each line that does has one of these words
    (schedulers, "train", r"probe|QNetwork|deepcopy|step\("),
    (schedulers, "check", "penalty|batch_norm"),
    (schedulers, "RunFolder.resume", "layer {index}"),
    (adam, "train", r"QNetwork|deepcopy|malloc|replay\.add"),
    (adam, "evaluate", r"threads|min\(|game\.step|send|receive|for game in games:"),
    (adam, "check", "penalty|batch_norm|threads|batch_size|conv_|frames"),
    (adam, "RunFolder.publish", "versions"),
]


def source(script):
    return Path(script.__file__).read_text(encoding="utf-8")


def definitions(script):
    """Each definition's text, comments included. A class's methods are definitions of their own."""
    lines, found = source(script).splitlines(), {}

    def take(node):
        first = min(part.lineno for part in [node, *getattr(node, "decorator_list", [])]) - 1
        text, lines[first : node.end_lineno] = lines[first : node.end_lineno], [""] * (node.end_lineno - first)
        return [line for line in text if line]

    for node in ast.parse(source(script)).body[1:]:
        if isinstance(node, ast.ClassDef):
            found |= {f"{node.name}.{part.name}": take(part) for part in node.body if isinstance(part, ast.FunctionDef)}
        if not isinstance(node, ast.Import | ast.ImportFrom):
            name = getattr(node, "name", None) or ast.unparse(node.test if hasattr(node, "test") else node.targets[0])
            found[name] = take(node)
    return found


@pytest.mark.parametrize(("first", "second"), DIFFERENCES, ids=lambda script: script.SCRIPT)
def test_scripts_differ_only_where_they_are_meant_to(first, second):
    ours, theirs = definitions(first), definitions(second)
    different = {name for name in ours | theirs if ours.get(name) != theirs.get(name)}
    assert different == {"ORIGIN", *DIFFERENCES[first, second].split()}
    assert [name for name in ours if name in theirs] == [name for name in theirs if name in ours]


@pytest.mark.parametrize(("script", "name", "words"), LINES)
def test_long_functions_differ_only_in_the_lines_that_must(script, name, words):
    changed = [x for x in difflib.ndiff(definitions(minatar)[name], definitions(script)[name]) if x[0] in "+-"]
    assert changed and all(re.search(words, line) for line in changed)


@each_script()
def test_a_script_uses_no_private_name(script):
    attributes = [node.attr for node in ast.walk(ast.parse(source(script))) if isinstance(node, ast.Attribute)]
    assert not [name for name in attributes if re.match("_[^_]", name)]


@each_script()
def test_a_script_names_itself_and_all_that_it_imports(script):
    assert script.__name__ == script.SCRIPT == script.ORIGIN
    block = re.match(r"# /// script\n(.*?)# ///", source(script), re.DOTALL)[1]
    needs = tomllib.loads(re.sub(r"(?m)^# ?", "", block))["dependencies"]
    required = (ROOT / "requirements.txt").read_text().split()
    assert set(needs) <= {*required, *(line.split(">")[0] for line in required)}
    imported = set(re.findall(r"(?m)^(?:import|from) (\w+)", source(script))) - sys.stdlib_module_names
    assert imported <= {need.split(">")[0].replace("-", "_") for need in needs}


def test_the_scheduler_scripts_sn_is_the_main_scripts():
    expected = weights(train(minatar, sn_layers=(-2, -3)))
    assert_identical(weights(train(schedulers, sn_layers=(-2, -3), scheduler="sn", run_dir="other")), expected)


def test_with_no_layer_every_scheduler_is_the_baseline():
    expected = weights(train(minatar, sn_layers=()))
    for name in ("div-out", "div-grad", "mul-eps", "sn"):
        assert_identical(weights(train(schedulers, sn_layers=(), scheduler=name, run_dir=name)), expected)


def test_with_adam_put_in_the_rmsprop_script_is_the_adam_script(monkeypatch):
    settings = {"optimizer_eps": 1e-3, "end_e": 0.1, "eval_steps": 0, "total_timesteps": 40}
    monkeypatch.setattr(rmsprop, "make_optimizer", adam.make_optimizer)
    assert_identical(weights(train(rmsprop, **settings)), weights(train(adam, run_dir="other", **settings)))


def test_under_random_play_c51_and_dqn_fill_the_same_replay():
    settings = {"end_e": 1.0, "eval_steps": 0, "total_timesteps": 40}
    folders = [train(script, run_dir=script.SCRIPT, **settings) for script in (adam, c51)]
    assert_identical(*(torch.load(folder / "checkpoint.pt", weights_only=True)["replay"] for folder in folders))
