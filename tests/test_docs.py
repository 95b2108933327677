import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from tests.helpers import ROOT, SCRIPTS, edited, minatar, operator_norm, rows, train
from tools.report.__main__ import Options, report
from tools.report.scores import comparison, interval

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def read(name):
    return (ROOT / name).read_text(encoding="utf-8")


def blocks(name, language):
    return re.findall(rf"```{language}\n(.*?)```", read(name), re.DOTALL)


def test_the_swap_for_ones_own_agent_gives_a_normalised_layer():
    [code] = blocks("docs/method.md", "python")
    names = {}
    exec(code, names)
    assert operator_norm(names["network"][2]) == pytest.approx(1, abs=0.01)


def test_the_lines_that_load_an_agent_play_with_its_own_settings():
    folder = train(minatar, game="asterix", sn_layers=(), run_dir="docs/results/dqn_sn_minatar/asterix__seed1")
    [code] = blocks("docs/running.md", "python")
    names = {}
    exec(code, names)
    assert names["game"].over and not names["network"].hidden[0].normalise
    assert torch.equal(names["network"].output.weight, torch.load(folder / "model.pt")["output.weight"])


@pytest.mark.parametrize("game", ["asterix", "breakout", "seaquest", "space_invaders"])
def test_a_shipped_agent_is_small_and_plays_about_as_well_as_in_its_last_evaluation(game, monkeypatch):
    folder = f"docs/results/dqn_sn_minatar/{game}__seed1"
    monkeypatch.chdir(ROOT)
    [code] = blocks("docs/running.md", "python")
    names = {}
    exec(code.replace("asterix", game), names)
    result = minatar.evaluate(replace(names["args"], eval_steps=16_000), names["network"], names["rng"])
    assert result["mean_return"] > 0.5 * rows(folder)[-1]["mean_return"]
    assert Path(folder, "model.pt").stat().st_size < 1_000_000


@pytest.mark.parametrize("diff", [diff for page in PAGES for diff in blocks(page, "diff")], ids=lambda diff: "edit")
def test_each_edit_that_a_page_prints_applies_and_changes_what_is_learned(diff):
    hunks = [hunk.splitlines(keepends=True) for hunk in diff.split("@@\n")]
    sides = [["".join(line[1:] for line in hunk if line[0] != other) for other in "+-"] for hunk in hunks]
    assert rows(train(edited("mine.py", *sides))) != rows(train(minatar, run_dir="original"))


def test_the_lab_page_has_the_scores_of_its_shipped_runs():
    table = {}  # a row of the page is one setting, with its seeds in order
    for folder in sorted(ROOT.glob("docs/lab/*/*")):
        results = pd.read_csv(folder / "results.csv")
        assert results.step.max() == 500_000
        setting = folder.parent.name + folder.name.rsplit("__seed")[0]
        table.setdefault(setting, []).append(results.mean_return[results.step >= 250_000].mean())
    assert len(table) == 10
    for setting, scores in table.items():
        method = "mulEps[-2]" if "mul-eps" in setting else "DQN" if "sn-layers=none" in setting else "SN[-2]"
        assert f"{method} | " + " | ".join(f"{score:.1f}" for score in scores) + " |\n" in read("docs/lab.md")


def test_shipped_paths_leave_room_under_windows_limit():
    assert max(len(str(path.relative_to(ROOT))) for path in ROOT.glob("docs/**/*")) <= 260 - 100


def test_every_flag_is_in_the_manual():
    flags = {f"--{name.replace('_', '-')}" for script in SCRIPTS for name in vars(script.Args())}
    assert flags == set(re.findall(r"^\| `(--[a-z-]+)`", read("docs/running.md"), re.MULTILINE))


def assert_each_seed_is_on_the_results_page(runs):
    for (_, method, game), seeds in runs.groupby(["setup", "method", "game"]):
        best, last = (", ".join(f"{score:.2f}" for score in seeds[name]) for name in ("best", "last"))
        assert f"| {game} | {method} | {best} | {last} |" in read("docs/results.md")


def test_the_results_page_has_the_scores_of_every_shipped_run():
    report(Options(ROOT / "docs/results", Path("out"), setups=0), [])
    scores = pd.read_csv("out/games.csv")
    assert scores["seeds"].sum() == len(list(ROOT.glob("docs/results/*/*")))
    for row in scores[~scores.setup.str.contains("total-timesteps=2000000")].itertuples():  # shown by seed only
        assert f"| {row.game} | {row.method} | {row.best:.2f} | {row.last:.2f} |" in read("docs/results.md")
    assert_each_seed_is_on_the_results_page(pd.read_csv("out/runs.csv"))
    means = pd.read_csv("out/minatar-normalised-score.csv").query("games == 4").groupby("method")["mean"]
    assert len(means) == 5
    for method, (best, last) in means:
        assert f"| {method} | {best:.1f} | {last:.1f} |" in read("docs/results.md")


def stretched(value, low, high):
    return value - 2 * (value - low), value + 2 * (high - value)


def verdict(estimate, above):
    low, high = stretched(*estimate)
    return "holds" if low > above else "does not hold" if high < above else "too few runs to tell"


def estimate(row, name):
    return row[[name, f"{name} low", f"{name} high"]].tolist()


def scorecard_row(claim):
    """The measurement, the number of runs and the verdict."""
    scorecard, *_ = read("docs/results.md").split("\n## ")
    [line] = re.findall(rf"^\| \[?{re.escape(claim)}.*", scorecard, re.MULTILINE)
    *_, measurement, runs, judged = line.strip("| ").split(" | ")
    return measurement, int(runs), judged


def test_the_scorecard_has_the_intervals_and_verdicts_of_sn_against_dqn():
    report(Options(ROOT / "docs/results", Path("out"), "headline", setups=0, seeds=(1, 2, 3)), [])
    count = len(pd.read_csv("out/runs.csv"))
    assert count == 2 * 4 * 3  # methods, games, seeds

    row = pd.read_csv("out/differences.csv", index_col="evaluation").loc["best"]
    gain, chance = estimate(row, "difference"), estimate(row, "P(improvement)")
    measurement, *rest = scorecard_row("SN[-2] beats DQN")
    assert (
        "{:+.1f} [{:.1f}, {:.1f}]; probability of improvement {:.2f} [{:.2f}, {:.2f}]".format(*gain, *chance)
        in measurement
    )
    assert rest == [count, verdict(gain, above=0)]

    rank = estimate(pd.read_csv("out/probe-differences.csv", index_col="probe").loc["effective rank"], "difference")
    measurement, *rest = scorecard_row("SN keeps the features' rank")
    assert "{:+.1f} [{:.1f}, {:.1f}]".format(*rank) in measurement and rest == [count, verdict(rank, above=0)]

    radii = pd.read_csv("out/probes.csv", index_col="method").query("probe != 'effective rank'")
    dqn, sn = estimate(radii.loc["baseline"], "mean"), estimate(radii.loc["SN[-2]"], "mean")
    measurement, *rest = scorecard_row("layer -2 has the largest radius")
    assert "DQN {:.2f} [{:.2f}, {:.2f}], SN {:.2f} [{:.2f}, {:.2f}]".format(*dqn, *sn) in measurement
    assert rest == [count, f"DQN: {verdict(dqn, above=1)}. SN: {verdict(sn, above=1)}"]

    table_5 = pd.read_csv("out/table-5.csv", index_col="game")
    measurement, *rest = scorecard_row("smoothness says little")
    for game, row in table_5.iterrows():
        name = game.replace("_", " ").title()
        assert "{} {:.2f} [{:.2f}, {:.2f}]".format(name, *estimate(row, "Spearman")) in measurement
    low, high = table_5["Spearman low"], table_5["Spearman high"]
    weak, strong = (low > -0.5) & (high < 0.5), (low > 0.5) | (high < -0.5)
    assert rest == [count, "holds" if weak.all() else "does not hold" if strong.any() else "too few runs to tell"]


def test_the_scorecard_has_the_schedulers_gains():
    report(Options(ROOT / "docs/results", Path("out"), "headline-schedulers", setups=0), [])
    rows = pd.read_csv("out/differences.csv").query("against == 'baseline' and evaluation == 'best'")
    rows = rows[rows.method != "SN[-2]"]
    measurement, *rest = scorecard_row("each scheduler recovers")
    assert len(rows) == 3 and rows["difference low"].isna().all()
    assert all(f"{row.method.removesuffix('[-2]')} {row.difference:+.1f}" in measurement for row in rows.itertuples())
    runs = pd.read_csv("out/runs.csv")
    assert rest == [runs.method.isin(rows.method).sum(), "too few runs to tell"]


def test_the_method_page_has_where_the_schedulers_end():
    def last_rows(flag):
        files = {game: runs / f"{game}{flag}__seed1/results.csv" for game in games}
        return pd.DataFrame({game: pd.read_csv(file).iloc[-1] for game, file in files.items()}).T

    runs = ROOT / "docs/results/spectral_schedulers_minatar"
    games = ("asterix", "breakout", "seaquest", "space_invaders")
    page = " ".join(read("docs/method.md").split())
    div_grad, mul_eps = last_rows("__scheduler=div-grad"), last_rows("__scheduler=mul-eps")
    for method, last in {"divOut": last_rows(""), "divGrad": div_grad, "mulEps": mul_eps}.items():
        assert f"{last.radius_product.min():.0f} to {last.radius_product.max():.0f} for {method}" in page
    ratio = mul_eps.scaled_eps / mul_eps.median_sqrt_v
    assert f"is {ratio.min():.0f} to {ratio.max():.0f} times its median" in page
    gaps = (div_grad.median_sqrt_v * div_grad.radius_product / mul_eps.median_sqrt_v - 1).abs()
    assert (gaps < pd.Series({"asterix": 0.05, "breakout": 0.08, "seaquest": 0.05, "space_invaders": 0.12})).all()
    assert f"within {np.ceil(100 * gaps.max()):.0f}% of mulEps's" in page


def test_the_results_page_has_sn_without_the_gradient_through_the_radius_beside_div_out():
    def at_the_cut(folders):
        files = ROOT.glob(f"docs/results/{folders}/results.csv")
        return pd.concat(map(pd.read_csv, files)).query("step == 1_000_000")

    sn = at_the_cut("dqn_sn_minatar/breakout__seed*")
    without = at_the_cut("dqn_sn_minatar/breakout__norm-gradient=none__seed1").iloc[0]
    div_out = at_the_cut("spectral_schedulers_minatar/breakout__seed1").iloc[0]
    page = " ".join(read("docs/results.md").split())
    assert f"divOut scores {div_out.mean_return:.1f}," in page
    assert f"three seeds {sn.mean_return.min():.1f} to {sn.mean_return.max():.1f}" in page
    assert f"{without['radius_-2']:.1f} in this run and {div_out['radius_-2']:.1f} under divOut" in page
    assert all(f"against {radius:.1f} under SN" in page for radius in sn["radius_-2"])


def test_the_scorecard_has_each_method_on_all_hidden_layers():
    report(Options(ROOT / "docs/results", Path("out"), "asterix-all-hidden", setups=0), [])
    differences = pd.read_csv("out/differences.csv", index_col=["method", "against"]).query("evaluation == 'best'")
    sn, mul_eps = "SN[-2,-3,-4]", "mulEps[-2,-3,-4]"
    loss = estimate(differences.loc[sn, "baseline"], "difference")
    gain = estimate(differences.loc[mul_eps, sn], "difference")
    measurement, *rest = scorecard_row("mulEps learns")
    assert (differences["each with"] == "3 seeds").all()
    assert "DQN: {:+.1f} [{:.1f}, {:.1f}]; mulEps less SN: {:+.1f} [{:.1f}, {:.1f}]".format(*loss, *gain) in measurement
    assert max(stretched(*loss)) < 0 < min(stretched(*gain))  # DQN and mulEps both beat SN
    assert rest == [3 * 3, "holds"]  # methods, seeds
    lead = estimate(differences.loc[mul_eps, "baseline"], "difference")
    assert "{:+.1f} [{:.1f}, {:.1f}]".format(*lead) in read("docs/results.md")


def test_the_scorecard_has_sn_against_dqn_at_each_learning_rate():
    report(Options(ROOT / "docs/results", Path("out"), "asterix-rates", setups=0), [])
    differences = pd.read_csv("out/differences.csv", index_col="setup").query("evaluation == 'best'")
    measurement, *rest = scorecard_row("SN tolerates larger")
    verdicts = {}
    for rate in ("1e-4", "2.5e-4", "1e-3", "2.15e-3"):
        row = differences.loc[f"MinAtar DQN, learning-rate={float(rate)}"]
        gain = estimate(row, "difference")
        assert row["each with"] == "3 seeds"
        assert "{:+.1f} [{:.1f}, {:.1f}] at {}".format(*gain, rate) in measurement
        verdicts[rate] = verdict(gain, above=0)
    worst = min(verdicts["1e-3"], verdicts["2.15e-3"], key=["does not hold", "too few runs to tell", "holds"].index)
    assert rest == [4 * 2 * 3, worst]  # rates, methods, seeds


def test_the_scorecard_has_each_rival_against_sn_cut_at_the_same_step():
    report(Options(ROOT / "docs/results", Path("out"), "asterix-rivals", setups=0), [])
    runs = pd.read_csv("out/runs.csv")
    assert_each_seed_is_on_the_results_page(runs)
    assert (runs.groupby(["setup", "method"]).size() == 3).all()
    differences = pd.read_csv("out/differences.csv", index_col="method")
    differences = differences.query("against == 'SN[-2]' and evaluation == 'best'")

    def against_sn(rival):
        gap, low, high = estimate(differences.loc[rival], "difference")
        return f"{gap:+.1f} [{low:.1f}, {high:.1f}]", verdict((-gap, -high, -low), above=0)

    gap, judged = against_sn("baseline, ε × 10")
    measurement, *rest = scorecard_row("a constant larger ε")
    assert gap in measurement and rest == [2 * 3, judged]

    batch_norm_gap, batch_norm_verdict = against_sn("batch norm")
    penalty_gap, penalty_verdict = against_sn("penalty max 0.01")
    measurement, *rest = scorecard_row("batch normalisation")
    assert f"batch norm {batch_norm_gap}, penalty {penalty_gap}" in measurement
    assert rest == [3 * 3, f"Batch norm: {batch_norm_verdict}. Penalty: {penalty_verdict}"]


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("baseline", "sn-layers=none__"),
        ("SN[-2]", ""),
        ("batch norm", "sn-layers=none__batch-norm=True__"),
        ("penalty max 0.01", "sn-layers=none__gradient-penalty=max__"),
    ],
)
def test_the_method_page_has_the_probes_of_each_rival(method, settings):
    files = ROOT.glob(f"docs/results/dqn_sn_minatar/asterix__{settings}seed*/results.csv")
    at_the_cut = pd.concat(map(pd.read_csv, files)).query("step == 2_000_000")
    means = at_the_cut[["mean_return", "jacobian_norm", "effective_rank"]].mean()
    assert "| {} | {:.1f} | {:.1f} | {:.1f} |".format(method, *means) in read("docs/method.md")


def test_intervals_from_three_seeds_hold_the_truth_as_often_as_the_results_page_says():
    methods = np.random.default_rng(0).normal(size=(2, 1000, 3))  # 1,000 cases in which the true difference is 0
    difference, bounds = comparison(*methods)[0], interval(comparison, *methods)[:, 0]
    plain, wide = (np.mean((low < 0) & (high > 0)) for low, high in (bounds, stretched(difference, *bounds)))
    said = re.search(r"in (\d+)% of 1,000\ssimulated cases.*?in (\d+)%", read("docs/results.md"), re.DOTALL)
    assert [100 * plain, 100 * wide] == pytest.approx([int(x) for x in said.groups()], abs=0.51)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for link in re.findall(r"\]\((?!http)([^)]+)\)", read(page)):
        name, _, anchor = link.partition("#")
        file = page.parent / name if name else page
        assert file.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", read(file), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings], link
