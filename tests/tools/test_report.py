import itertools
import json
import os
import re
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from tests.helpers import ROOT, adam, c51, edited, minatar, rows, schedulers, start, train
from tools.report import figures, scores
from tools.report.__main__ import Options, report
from tools.report.labels import tabulate
from tools.report.references import ATARI_SCORES, TABLE_8_GAMES
from tools.report.runs import collect
from tools.sweep.plan import Selection, plan

LOW, MIDDLE, HIGH = 0.52, 61.7, 122.88  # Breakout's normalised 0, 50 and 100


def write_run(returns, script=minatar, columns=None, config=None, added=None, **settings):
    """A run folder with these evaluations, 100 steps apart."""
    args = script.Args(**{"total_timesteps": 100 * len(returns), "device": "cpu"} | settings)
    folder = Path("runs", str(len(list(Path().glob("runs/*")))))
    folder.mkdir(parents=True)
    whole = {"script": script.SCRIPT, "format": 1, "step": 100 * len(returns), "settings": vars(args) | (added or {})}
    (folder / "config.json").write_text(json.dumps(whole | (config or {})))
    results = {"step": 100 * np.arange(1, len(returns) + 1), "mean_return": returns} | (columns or {})
    pd.DataFrame(results).to_csv(folder / "results.csv", index=False)
    return folder


def copy_named(name):
    return {"script": name, "origin": "dqn_sn_minatar"}


def run_report(*flags, **options):
    report(Options(Path("runs"), Path("out"), **{"setups": 0} | options), list(flags))
    return Path("out/report.md").read_text(encoding="utf-8")


def table(name):
    return pd.read_csv(f"out/{name}.csv")


def pictures(most=4):
    return {picture.name: picture.figure for picture in figures.pictures(tabulate(collect(Path("runs"))[0]), most)}


def points(figure):
    """For each panel, each line's label and its (x, y) pairs."""
    return [[(x.get_label(), x.get_xydata().round(6).tolist()) for x in panel.lines] for panel in figure.axes]


def test_normalised_scores_use_table_3_and_the_human_scores():
    write_run([MIDDLE]), write_run([59.3], c51)
    run_report()
    assert table("minatar-normalised-score")["mean"][0] == pytest.approx(50)
    assert table("human-normalised-score")["mean"][0] == pytest.approx(200)
    assert len(TABLE_8_GAMES) == 54 and ATARI_SCORES["pong"] == (-20.7, 14.6)


def test_mean_median_and_interquartile_mean_by_hand():
    games = np.array([0, 10, 20, 30]), np.array([40, 60]), np.array([100, 500])
    assert scores.aggregate(*games) == pytest.approx([(15 + 50 + 300) / 3, 50, (20 + 30 + 40 + 60) / 4])


def test_the_interval_resamples_seeds_within_each_game():
    games = np.array([0.0, 0, 1, 1, 20]), np.array([1000.0, 1001, 1002])
    every = [[np.mean(draw) for draw in itertools.product(game, repeat=len(game))] for game in games]
    exact = np.percentile(np.add.outer(*every) / 2, [2.5, 97.5])
    assert scores.interval(scores.mean, *games) == pytest.approx(exact, abs=0.2)
    assert np.isnan(scores.interval(scores.mean, games[0], np.array([3.0]))).all()


def test_difference_and_probability_of_improvement_by_hand():
    ours = np.array([1.0, 3, 5]), np.array([10.0, 20])
    theirs = np.array([3.0, 4]), np.array([0.0, 5, 15, 8])
    # First game: of 6 pairs, 5 wins twice and 3 ties once. Second game: of 8 pairs, only 10 against 15 is lost.
    assert scores.comparison(*ours, *theirs) == pytest.approx([(3 + 15) / 2 - (3.5 + 7) / 2, (2.5 / 6 + 7 / 8) / 2])


def test_the_intervals_of_a_comparison_resample_both_methods():
    ours, theirs = [2.0, 5, 6, 9], [0.0, 1, 3, 7]
    draws = list(itertools.product(itertools.product(ours, repeat=4), itertools.product(theirs, repeat=4)))
    every = [((sum(x) - sum(y)) / 4, sum(a > b for a in x for b in y) / 16) for x, y in draws]
    exact = np.percentile(every, [2.5, 97.5], axis=0)
    found = scores.interval(scores.comparison, np.array(ours), np.array(theirs))
    assert found[:, 0] == pytest.approx(exact[:, 0], abs=0.25) and found[:, 1] == pytest.approx(exact[:, 1], abs=1 / 16)


def test_each_method_is_set_against_the_baseline_and_sn_on_the_games_that_both_have():
    for seed in (1, 2):
        write_run([MIDDLE, LOW], sn_layers=(), seed=seed), write_run([HIGH, LOW], seed=seed)
    write_run([78.9, 78.9], game="asterix"), write_run([HIGH, HIGH], sn_layers=(), gamma=0.5)
    write_run([LOW, LOW], sn_layers=(-3,)), write_run([LOW, HIGH], schedulers, scheduler="div-out", sn_layers=(-3,))
    write_run([LOW, LOW], sn_layers=(), batch_norm=True)
    page, found = run_report(), table("differences").round(6).set_index("evaluation")
    columns = ["method", "against", "games", "difference", "P(improvement)"]
    assert sorted(found.loc["best", columns].values.tolist()) == [
        ["SN[-2]", "baseline", 1, 50, 1],
        ["SN[-3]", "baseline", 1, -50, 0],
        ["batch norm", "SN[-2]", 1, -100, 0],
        ["batch norm", "baseline", 1, -50, 0],
        ["divOut[-3]", "SN[-3]", 1, 100, 1],
        ["divOut[-3]", "baseline", 1, 50, 1],
    ]
    assert ["SN[-2]", "baseline", 1, 0, 0.5] in found.loc["last", columns].values.tolist()
    assert "| 50.00 [50.00, 50.00] | 1.00 [1.00, 1.00] " in re.sub(" +", " ", page)


def test_a_lone_baseline_with_another_epsilon_is_set_against_the_methods_that_it_is_a_control_for():
    write_run([LOW], sn_layers=()), write_run([HIGH]), write_run([MIDDLE], sn_layers=(), optimizer_eps=3.125e-3)
    write_run([HIGH], sn_layers=(), optimizer_eps=3.125e-2, gamma=0.5)  # differs in more than ε
    write_run([HIGH], sn_layers=(), optimizer_eps=0.1, gamma=0.9), write_run([LOW], optimizer_eps=0.1, gamma=0.9)
    write_run([LOW], gamma=0.9)  # the baseline above is not alone, so it is no control for this run
    run_report()
    found = table("differences").round(6).query("evaluation == 'best'")
    assert sorted(found[["method", "against", "difference"]].values.tolist()) == [
        ["SN[-2]", "baseline", -100],
        ["SN[-2]", "baseline", 100],
        ["baseline, ε × 10", "SN[-2]", -50],
        ["baseline, ε × 10", "baseline", 50],
    ]


def probes(rank, *radii):
    """Two evaluations, of which the last has these values. The radii are from the output backwards."""
    return {"effective_rank": [1, rank]} | {f"radius_-{i}": [1, radius] for i, radius in enumerate(radii, start=1)}


def test_the_last_rank_and_the_lead_of_layer_minus_2s_radius_by_hand():
    write_run([9, 0], columns=probes(60, 2, 8, 4), sn_layers=(), seed=1)
    write_run([9, 0], columns=probes(80, 3, 9, 1), sn_layers=(), seed=2)
    write_run([9, 0], columns=probes(70, 1, 2, 1, 4), seed=1), write_run([9, 0], columns=probes(110, 8, 2, 1), seed=2)
    write_run([9, 0], seed=3), write_run([9, 0], columns=probes(1, 0, 5, 0), seed=4)  # no ratio to be had
    run_report()
    assert table("probes")[["method", "each with", "probe", "mean", "mean low", "mean high"]].values.tolist() == [
        ["baseline", "2 seeds", "effective rank", 70, 60, 80],
        ["baseline", "2 seeds", "radius of -2 / largest other", 2.5, 2, 3],
        ["SN[-2]", "2 seeds", "effective rank", 90, 70, 110],
        ["SN[-2]", "2 seeds", "radius of -2 / largest other", 0.375, 0.25, 0.5],
    ]
    rank = table("probe-differences").set_index("probe").loc["effective rank"]
    assert rank[["difference", "difference low", "difference high", "P(improvement)"]].tolist() == [20, -10, 50, 0.75]


def test_the_bootstrap_of_long_curves_takes_little_memory():
    games = np.random.default_rng(0).random((4, 500, 10))
    tracemalloc.start()
    scores.interval(scores.mean, *games)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 100e6  # all resamples at once are 320 MB


def test_best_and_last_scores_by_hand_with_no_interval_for_one_seed():
    write_run([0.52, 122.88, 61.7], seed=1)
    write_run([0.52, 0.52, 61.7], seed=2, threads=2)
    write_run([2.86, 2.86, 360.92], game="space_invaders", sn_layers=())
    write_run([1, 2, 3], game="freeway")
    page, rows = run_report(), table("minatar-normalised-score")
    assert rows[["method", "evaluation", "games", "each with", "mean"]].round(6).values.tolist() == [
        ["baseline", "best", 1, "1 seed", 100],
        ["baseline", "last", 1, "1 seed", 100],
        ["SN[-2]", "best", 1, "2 seeds", 75],
        ["SN[-2]", "last", 1, "2 seeds", 50],
    ]
    assert rows["mean low"].isna().tolist() == [True, True, False, False] and "75.00 [50.00, 100.00]" in page
    assert table("games").set_index("game").loc["freeway", "best"] == 3
    assert "baseline: breakout, seed 2" in page  # missing
    assert "--total-timesteps 300 " in page.split("All MinAtar DQN runs have")[1]


@pytest.mark.parametrize(
    "setting",
    [
        *({"gamma": 0.9}, {"eval_e": 0.1}, {"penalty_coef": 1.0}, {"script": schedulers}),
        *({"config": copy_named("mine")}, {"added": {"tilt": [1, 2]}}, {"config": {"script": "ppo"}}),
    ],
)
def test_runs_that_differ_in_any_other_setting_are_never_averaged(setting):
    write_run([1.0], seed=1)
    write_run([3.0], seed=2, **setting)
    write_run([5.0, 5.0], seed=3)
    run_report()
    assert sorted(table("games")["best"]) == [1, 3, 5]
    assert not table("games").duplicated(["setup", "method"]).any()


def test_unfinished_unreadable_and_repeated_runs_are_named_and_left_out():
    shutil.copytree(write_run([1.0, 2.0]), "runs/z copy")
    unfinished = write_run([50.0], seed=2, total_timesteps=200)
    damage = ["step,mean_return\n100\n", "step,mean_return\n100,nan\n", "", "step,mean_return\n100,9\n"]
    damaged = [write_run([9.0, 9.0], seed=seed) for seed in range(3, 8)]
    for folder, text in zip(damaged, damage, strict=False):
        (folder / "results.csv").write_text(text)
    (damaged[-1] / "config.json").write_text("[1]")
    page = run_report()
    assert table("runs")["best"].tolist() == [2] and f"{unfinished}: at step 100 of 200" in page
    assert "z copy: the same" in page and all(str(folder) in page.split("report: unreadable")[1] for folder in damaged)
    assert f"{damaged[3]}: results.csv ends at step 100, but config.json is at step 200" in page
    run_report(steps=100)
    assert table("runs")["best"].tolist() == [1, 50]


@pytest.mark.parametrize(
    "data",
    [
        b"\xef\xbb\xbfStep, Mean Return\r\n100, 1.5\r\n  \r\n200,2.0\r\n,\r\n\r\n",
        b"step;mean_return\n100;1,5\n200;2\n",
        b'sep=;\n"step";"mean_return";note\n200;2;good\n100;1.5;\n',
        "My run\r\nmean_return\tstep\r\n1.5\t100\r\n2\t200\r\n".encode("utf-16"),
    ],
)
def test_files_saved_by_a_spreadsheet_or_on_windows_read_the_same(data):
    folder = write_run([0, 0])
    (folder / "results.csv").write_bytes(data)
    (folder / "config.json").write_text((folder / "config.json").read_text(), encoding="utf-16")
    [run], _ = collect(Path("runs"))
    assert (run.results["step"].tolist(), run.results["mean_return"].tolist()) == ([100, 200], [1.5, 2])


def test_columns_that_were_retyped_as_words_are_still_known():
    (write_run([0]) / "results.csv").write_text("Step,Mean Return,Radius 2,Radius -1,Effective Rank\n100,1,2,3,4\n")
    [run], _ = collect(Path("runs"))
    assert [run.results[name][0] for name in ("radius_-2", "radius_-1", "effective_rank")] == [2, 3, 4]


def test_numbers_with_both_a_point_and_a_comma_are_named_as_the_cause():
    (write_run([0]) / "results.csv").write_text("step;mean_return\n100;1,234.5\n")
    assert "1,234.5" in collect(Path("runs"))[1]["unreadable"][0]


@pytest.mark.skipif(os.name == "nt", reason="Windows lets only administrators make symbolic links")
def test_runs_behind_a_symbolic_link_are_found_once():
    write_run([1.0]).parent.rename("scratch")
    Path("runs").mkdir()
    for link, target in [("runs/link", "scratch"), ("runs/again", "scratch"), ("scratch/loop", "runs")]:
        Path(link).symlink_to(Path(target).absolute())
    runs, left_out = collect(Path("runs"))
    assert len(runs) == 1 and not left_out


def test_a_report_imports_neither_a_script_nor_torch():
    write_run([1.0, 2.0], config=copy_named("this"), game="cartpole", added={"tilt": 1})
    process = start("-X", "importtime", "-m", "tools.report", "runs")
    imported = {line.split("|")[-1].strip() for line in process.communicate()[1].splitlines()}
    assert process.returncode == 0 and "pandas" in imported and not imported & {"torch", "this", "dqn_sn_minatar"}
    assert "| this SN[-2] tilt=1 | cartpole |" in Path("report/report.md").read_text(encoding="utf-8")


def test_it_says_when_other_code_made_some_of_a_groups_runs():
    write_run([1.0], config={"fingerprint": "aaaa"}), write_run([1.0], config={"fingerprint": "bbbb"}, sn_layers=())
    assert "different code" not in run_report()
    write_run([1.0], config={"fingerprint": "bbbb"}, seed=2)
    assert "SN[-2] were made by different code, with the fingerprints aaaa, bbbb." in run_report()


def test_a_users_text_stays_text():
    write_run([1.0, 2.0], config=copy_named("=cmd|<b>"), game="@$\\x$"), write_run([1.0, 2.0], config=copy_named("_a"))
    page = run_report(setups=1)
    assert set(table("runs")["method"]) == {"'=cmd|<b> SN[-2]", "_a SN[-2]"} and "'@$\\x$" in set(
        table("games")["game"]
    )
    assert r"| =cmd\|\<b\> SN[-2] | @\$\\x\$ " in page
    assert {text.get_text() for text in pictures()["returns-1"].legends[0].texts} == {"=cmd|<b> SN[-2]", "_a SN[-2]"}


def test_an_experiment_takes_the_sweeps_script_and_grid():
    script = edited("mine.py")
    for gamma in (0.5, 0.6):
        write_run([gamma], script, gamma=gamma, config=copy_named("mine"))
    write_run([9.0], gamma=0.5)
    selection = {"games": ("breakout",), "seeds": (1,), "script": Path("mine.py"), "grid": ("gamma=0.5,0.7",)}
    page = run_report("--total-timesteps", "100", experiment="headline", **selection)
    assert table("runs")["best"].tolist() == [0.5] and page.count("python mine.py") == 3


def test_an_experiment_takes_its_own_runs_at_its_own_length_and_names_the_rest():
    write_run([1.0, 2.0, 99.0])
    write_run([7.0, 7.0], gamma=0.5)
    page = run_report("--total-timesteps", "200", experiment="headline", games=("breakout",), seeds=(1,))
    assert table("runs")["best"].tolist() == [2] and "--game breakout --sn-layers --total-timesteps 200" in page


def test_an_empty_folder_gets_a_message_and_no_report():
    Path("runs").mkdir()
    with pytest.raises(SystemExit, match="no finished run"):
        run_report()
    assert not Path("out").exists()


def test_spearman_pairs_each_best_score_with_the_norm_at_that_evaluation():
    for seed, (best, norm) in enumerate([(10, 2), (20, 1), (30, 4), (40, 3), (50, 5)]):
        write_run(
            [best, 0],
            columns={"jacobian_norm": [norm, -best]},
            seed=seed,
            sn_layers=(-2,) * (seed % 2),
            fc_width=8 + seed,
        )
    write_run([99, 0], columns={"jacobian_norm": [0, 0]}, sn_layers=(-3,))
    run_report()
    assert table("table-5")[["runs", "Spearman"]].values.tolist() == [[5, pytest.approx(1 - 6 * 4 / (5 * 24))]]
    fisher = np.tanh(np.arctanh(0.8) + np.array([-1.96, 1.96]) / np.sqrt(5 - 3))
    assert table("table-5").loc[0, ["Spearman low", "Spearman high"]].tolist() == pytest.approx(fisher, abs=1e-4)


def test_atari_scores_stand_beside_table_8_on_its_games():
    for game, score in [("breakout", 30.5), ("pong", -20.7), ("boxing", 60.1), ("video_pinball", 1e6)]:
        write_run([score], adam, game=game)
    run_report()
    expected = [3, pytest.approx(200), pytest.approx(100), 719.95, 178.18]
    assert table("table-8")[["games", "mean", "median", "paper's mean", "paper's median"]].values.tolist() == [expected]


def test_a_curve_across_games_weighs_games_equally():
    write_run([LOW, HIGH], seed=1), write_run([LOW, LOW], seed=2), write_run([78.9, 78.9], game="asterix")
    assert points(pictures()["across-minatar"]) == [[("SN[-2]", [[100, 50], [200, 75]])]]


def test_returns_rank_and_radii_each_plot_their_own_column_with_a_band():
    for seed in (0, 2):
        columns = {"effective_rank": [30 + seed, 40], "radius_-1": [5, 6], "radius_-2": [7, 8]}
        write_run([1 + seed, 4], columns=columns, seed=seed)
    drawn = pictures()
    assert points(drawn["returns-1"]) == [[("SN[-2]", [[100, 2], [200, 4]])]]
    assert points(drawn["rank-1"]) == [[("SN[-2]", [[100, 31], [200, 40]])]]
    assert points(drawn["radii-1"]) == [[("SN[-2]", [[100, 5], [200, 6]])], [("SN[-2]", [[100, 7], [200, 8]])]]
    assert [panel.get_title().split("\n")[0] for panel in drawn["radii-1"].axes] == ["layer -1", "layer -2"]
    band = drawn["returns-1"].axes[0].collections[0].get_paths()[0].vertices
    assert set(map(tuple, band)) == {(100, 1), (100, 3), (200, 4)}


def test_the_denominator_is_drawn_for_mul_eps_alone():
    for scheduler, seed in [("mul-eps", 0), ("mul-eps", 2), ("div-grad", 7)]:
        columns = {"scaled_eps": [1 + seed, 5], "median_sqrt_v": [8, 6 + seed]}
        write_run([0, 0], schedulers, columns, scheduler=scheduler, seed=seed, optimizer_eps=0.5)
    assert points(pictures()["denominator-1"]) == [
        [("ρ ε", [[100, 2], [200, 5]]), ("median √v̂", [[100, 8], [200, 7]]), ("ε", [[100, 0.5], [200, 0.5]])]
    ]


def test_one_varying_number_gives_the_first_picture_with_a_copy_beside_its_original():
    probes = {"effective_rank": [1, 1], "radius_-1": [1, 1], "jacobian_norm": [1, 1]}
    for score, rate in enumerate([1e-3, 1e-5, 1e-4]):
        write_run([score, 0], columns=probes, learning_rate=rate)
        write_run([0, 10 + score], columns=probes, learning_rate=rate, config=copy_named("mine"))
    drawn = pictures()
    assert list(drawn) == ["score-by-learning-rate", "returns-1", "rank-1", "radii-1"]
    assert points(drawn["score-by-learning-rate"]) == [
        [("SN[-2]", [[1e-5, 1], [1e-4, 2], [1e-3, 0]]), ("mine SN[-2]", [[1e-5, 11], [1e-4, 12], [1e-3, 10]])]
    ]
    assert [line.get_linestyle() for line in drawn["score-by-learning-rate"].axes[0].lines] == ["-", "--"]


def test_a_copys_own_number_can_be_the_axis_and_several_games_are_normalised():
    for tilt, score in [(0.1, LOW), (0.9, HIGH)]:
        for game, value in [("breakout", score), ("asterix", 78.9)]:
            write_run([value], game=game, added={"tilt": tilt}, config=copy_named("mine"))
    write_run([MIDDLE]), write_run([0.49], game="asterix")
    drawn = pictures()
    assert list(drawn) == ["score-by-tilt"]  # one evaluation is no curve
    assert points(drawn["score-by-tilt"]) == [
        [("SN[-2]", [[0, 25], [1, 25]]), ("mine SN[-2]", [[0.1, 50], [0.9, 100]])]
    ]


def test_the_optimiser_views_plot_each_setups_score():
    for eps, order in [(0.01, [5, 3, 1]), (0.1, [0, 2, 4])]:
        for rate, place in zip([1e-5, 1e-4, 1e-3], order, strict=True):
            for layers, share in [((), 0.1), ((-2,), 0.2)]:
                write_run([LOW + place * share * (HIGH - LOW)], learning_rate=rate, optimizer_eps=eps, sn_layers=layers)
    drawn = pictures()
    assert dict(points(drawn["optimisers"])[0]) == {
        "baseline": [[1e-5, 50], [1e-4, 30], [1e-3, 10]],
        "SN[-2]": [[1e-5, 100], [1e-4, 60], [1e-3, 20]],
    }
    [lines] = points(drawn["sorted-settings"])
    assert [sorted(xy) for _, xy in lines] == [[[place, place * gain] for place in range(6)] for gain in (10, 20)]


def test_smoothness_is_the_score_against_the_norm_at_the_best_evaluation():
    for seed in range(6):
        write_run([10 + seed, 0], columns={"jacobian_norm": [seed, 99]}, seed=seed)
    assert points(pictures()["smoothness-1"]) == [[("SN[-2]", [[seed, 10 + seed] for seed in range(6)])]]


def last_values(figure):
    return [{label: xy[-1][1] for label, xy in panel} for panel in points(figure)]


def test_a_penalty_is_drawn_at_its_best_coefficient():
    for coefficient, score in [(0.001, 1.0), (0.01, HIGH), (1e-5, 2.0)]:
        write_run([0, score], sn_layers=(), gradient_penalty="max", penalty_coef=coefficient)
    write_run([0, MIDDLE], sn_layers=(), batch_norm=True), write_run([0, LOW])
    write_run([0, MIDDLE], sn_layers=(), optimizer_eps=3.125e-3)
    expected = {"baseline, ε × 10": 50, "SN[-2]": 0, "batch norm": 50, "penalty max": 100}
    assert last_values(pictures()["regularisers"]) == [expected]


def test_the_views_by_network_lipschitz_constant_and_scheduler_plot_their_own_runs():
    write_run([0, LOW], sn_layers=()), write_run([0, MIDDLE]), write_run([0, HIGH], fc_width=8)
    write_run([0, HIGH], lipschitz=2.0), write_run([0, HIGH], schedulers, scheduler="mul-eps")
    write_run([0, MIDDLE], sn_layers=(), optimizer_eps=3.125e-3)
    drawn = pictures(0)
    assert last_values(drawn["network-size"]) == [{"SN[-2]": 100}, {"baseline": 0, "SN[-2]": 50}]
    assert last_values(drawn["lipschitz"]) == [{"baseline": 0, "SN[-2] λ=2": 100}]
    assert last_values(drawn["schedulers"]) == [{"baseline": 0, "baseline, ε × 10": 50, "SN[-2]": 50, "mulEps": 100}]


def test_a_method_keeps_its_colour_whatever_else_is_in_the_report():
    write_run([1.0, 1.0], sn_layers=(-3,))
    alone = pictures()["returns-1"].axes[0].lines[0].get_color()
    write_run([1.0, 1.0], sn_layers=()), write_run([1.0, 1.0])
    colours = {line.get_label(): line.get_color() for line in pictures()["returns-1"].axes[0].lines}
    assert colours["SN[-3]"] == alone and len(set(colours.values())) == 3


@pytest.mark.parametrize(
    ("name", "flags", "expected"),
    [
        ("optimisers", "--conv-layers 1 --conv-width 8 --fc-width 8", "optimisers sorted-settings"),
        ("long", "", "network-size"),
        ("asterix-rates", "", "score-by-learning-rate"),
        ("asterix-rivals", "", "score-by-optimizer-eps regularisers"),
        ("asterix-all-hidden", "", "schedulers"),
        ("regularisers", "--conv-width 8 --fc-width 8", "score-by-conv-layers network-size regularisers"),
        ("lipschitz", "", "score-by-lipschitz lipschitz"),
        ("schedulers", "--conv-layers 2 --conv-width 8 --fc-width 8", "score-by-optimizer-eps schedulers"),
    ],
)
def test_each_experiment_gets_the_papers_view(name, flags, expected):
    for run in plan(name, Selection(games=["breakout"], seeds=[1]), flags.split(), Path("runs")):
        write_run([1.0, 2.0], run.script, **vars(run.args) | {"total_timesteps": 200})
    assert list(pictures(0)) == expected.split()


def test_real_runs_of_both_suites_are_reported():
    best = [max(row["mean_return"] for row in rows(train(script, run_dir=None))) for script in (c51, minatar)]
    shutil.copytree(ROOT / "tests/fixtures/format-1", "runs/format 1")
    page = run_report(setups=3)
    assert table("runs")["best"].tolist()[:2] == pytest.approx(best) and len(table("runs")) == 3
    for name in ("returns-1", "radii-1", "rank-1"):
        assert f"({name}.png)" in page and Image.open(f"out/{name}.png").width >= 600
