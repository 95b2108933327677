import re
from pathlib import Path

import pandas as pd
import pytest
import torch

from tests.helpers import ROOT, SCRIPTS
from tools.report.__main__ import Options, report

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def read(name):
    return (ROOT / name).read_text(encoding="utf-8")


def test_the_lines_for_ones_own_agent_train_a_normalised_layer():
    [code] = re.findall(r"```python\n(.*?)```", read("docs/method.md"), re.DOTALL)
    names = {}
    exec(code, names)
    hidden, states = names["hidden"], torch.randn(100, 4)
    top_singular_value = torch.linalg.matrix_norm(hidden.weight, 2)
    assert torch.allclose(hidden(torch.eye(64)), hidden.weight.T / top_singular_value + hidden.bias, atol=1e-4)
    assert (names["network"](states) - 1).abs().mean() < 0.1
    assert torch.equal(names["target"](states), names["network"](states))


def test_every_flag_is_in_the_manual():
    flags = {f"--{name.replace('_', '-')}" for script in SCRIPTS for name in vars(script.Args())}
    assert flags == set(re.findall(r"^\| `(--[a-z-]+)`", read("docs/running.md"), re.MULTILINE))


def test_the_results_page_has_the_scores_of_every_shipped_run():
    report(Options(ROOT / "docs/results", Path("out"), setups=0), [])
    scores = pd.read_csv("out/games.csv")
    assert scores["seeds"].sum() == len(list(ROOT.glob("docs/results/*/*")))
    for row in scores.itertuples():
        assert f"| {row.game} | {row.method} | {row.best:.2f} | {row.last:.2f} |" in read("docs/results.md")
    runs = pd.read_csv("out/runs.csv")
    for row in runs[runs.duplicated(["setup", "method", "game"], keep=False)].itertuples():
        assert f"| {row.seed} | {row.method} | {row.best:.2f} | {row.last:.2f} |" in read("docs/results.md")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for link in re.findall(r"\]\((?!http)([^)]+)\)", read(page)):
        name, _, anchor = link.partition("#")
        file = page.parent / name if name else page
        assert file.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", read(file), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings], link
