import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageSequence

from tests.helpers import adam, c51, each_script, minatar, rows, schedulers, train
from tools import figures, scores, watch
from tools.agents import find_agents
from tools.plan import plan
from tools.references import ATARI_SCORES, TABLE_8_GAMES
from tools.report import Options, report
from tools.runs import collect
from tools.scripts import load


def write_run(returns, script=minatar, norms=None, **settings):
    """A run folder with these evaluations, 100 steps apart."""
    args = script.Args(**{"total_timesteps": 100 * len(returns), "device": "cpu"} | settings)
    folder = script.run_path(args)
    folder.mkdir(parents=True)
    config = {"script": script.SCRIPT, "format": 1, "step": 100 * len(returns), "settings": vars(args)}
    (folder / "config.json").write_text(json.dumps(config))
    columns = {"step": 100 * np.arange(1, len(returns) + 1), "mean_return": returns}
    pd.DataFrame(columns | ({"jacobian_norm": norms} if norms else {})).to_csv(folder / "results.csv", index=False)
    return folder


def run_report(*flags, **options):
    report(Options(Path("runs"), Path("out"), **{"setups": 0} | options), list(flags))
    return Path("out/report.md").read_text(encoding="utf-8")


def table(name):
    return pd.read_csv(f"out/{name}.csv")


def drawn(view, *arguments):
    """For each panel of a view's first figure, its lines by label."""
    picture = next(view(find_agents(collect(Path("runs")).runs), *arguments))
    return [{line.get_label(): line for line in panel.lines} for panel in picture.figure.axes]


def test_normalised_scores_use_table_3_and_the_human_scores():
    assert scores.normalise("dqn_sn_minatar", "breakout", np.array([0.52, 61.7, 122.88])) == pytest.approx([0, 50, 100])
    assert scores.normalise("c51_sn_atari", "breakout", np.array([1.7, 59.3])) == pytest.approx([0, 200])
    assert len(TABLE_8_GAMES) == 54 and ATARI_SCORES["pong"] == (-20.7, 14.6)


def test_mean_median_and_interquartile_mean_by_hand():
    games = np.array([0, 10, 20, 30]), np.array([40, 60]), np.array([100, 500])
    assert scores.aggregate(*games) == pytest.approx([(15 + 50 + 300) / 3, 50, (20 + 30 + 40 + 60) / 4])


def test_the_interval_resamples_seeds_within_each_game():
    games = np.array([0.0, 0, 1, 1, 20]), np.array([1000.0, 1001, 1002])
    every = [[np.mean(draw) for draw in itertools.product(game, repeat=len(game))] for game in games]
    exact = np.percentile(np.add.outer(*every) / 2, [2.5, 97.5])
    assert scores.interval(*games)[:, 0] == pytest.approx(exact, abs=0.2)
    assert scores.interval(games[0], np.array([3.0])) is None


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
    assert "All MinAtar DQN runs have `--total-timesteps 300`." in page


@pytest.mark.parametrize("setting", [{"gamma": 0.9}, {"eval_e": 0.1}, {"penalty_coef": 1.0}, {"script": schedulers}])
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
    damage = ["step,mean_return\n100\n", "step,mean_return\n100,nan\n", "", "step;mean_return\n100;2\n"]
    damaged = [write_run([9.0, 9.0], seed=seed) for seed in range(3, 8)]
    for folder, text in zip(damaged, damage, strict=False):
        (folder / "results.csv").write_text(text)
    (damaged[-1] / "config.json").write_text("[1]")
    page = run_report()
    assert table("runs")["best"].tolist() == [2] and f"{unfinished}: at step 100 of 200" in page
    assert "z copy: the same" in page and all(str(folder) in page.split("report: unreadable")[1] for folder in damaged)
    assert f"{damaged[3]}: results.csv must be a header, then full rows of numbers between commas" in page
    run_report(steps=100)
    assert table("runs")["best"].tolist() == [1, 50]


def test_results_saved_by_a_spreadsheet_read_the_same():
    path = write_run([1.0, 2.0]) / "results.csv"
    path.write_bytes(b"\xef\xbb\xbfStep, Mean_Return\r\n100, 1\r\n  \r\n200,2.0\r\n,\r\n\r\n")
    assert collect(Path("runs")).runs[0].results["mean_return"].tolist() == [1, 2]


def test_an_experiment_takes_its_own_runs_at_its_own_length_and_names_the_rest():
    write_run([1.0, 2.0, 99.0])
    write_run([7.0, 7.0], gamma=0.5)
    page = run_report("--total-timesteps", "200", experiment="headline", games=("breakout",), seeds=(1,))
    assert table("runs")["best"].tolist() == [2] and "--seed 1 --sn-layers --total-timesteps 200" in page


def test_an_empty_folder_gets_a_message_and_no_report():
    Path("runs").mkdir()
    with pytest.raises(SystemExit, match="no finished run"):
        run_report()
    assert not Path("out").exists()


def test_spearman_pairs_each_best_score_with_the_norm_at_that_evaluation():
    for seed, (best, norm) in enumerate([(10, 2), (20, 1), (30, 4), (40, 3), (50, 5)]):
        write_run([best, 0], norms=[norm, -best], seed=seed, sn_layers=(-2,) * (seed % 2), fc_width=8 + seed)
    write_run([99, 0], norms=[0, 0], sn_layers=(-3,))
    run_report()
    assert table("table-5")[["runs", "Spearman"]].values.tolist() == [[5, pytest.approx(1 - 6 * 4 / (5 * 24))]]


def test_atari_scores_stand_beside_table_8_on_its_games():
    for game, score in [("breakout", 30.5), ("pong", -20.7), ("boxing", 60.1), ("video_pinball", 1e6)]:
        write_run([score], adam, game=game)
    run_report()
    expected = [3, pytest.approx(200), pytest.approx(100), 719.95, 178.18]
    assert table("table-8")[["games", "mean", "median", "paper's mean", "paper's median"]].values.tolist() == [expected]


def test_a_curve_across_games_weighs_games_equally():
    write_run([0.52, 122.88], seed=1), write_run([0.52, 0.52], seed=2), write_run([78.9, 78.9], game="asterix")
    assert drawn(figures.overview)[0]["SN[-2]"].get_xydata() == pytest.approx(np.array([[100, 50], [200, 75]]))


def test_a_penalty_is_drawn_at_its_best_coefficient():
    for coefficient, score in [(0.001, 1.0), (0.01, 122.88), (0.1, 2.0)]:
        write_run([score], sn_layers=(), gradient_penalty="max", penalty_coef=coefficient)
    assert drawn(figures.by_regulariser)[0]["penalty max"].get_ydata() == pytest.approx([100])


def test_an_agent_keeps_its_colour_whatever_else_is_in_the_report():
    write_run([1.0], sn_layers=(-3,))
    alone = drawn(figures.overview)[0]["SN[-3]"].get_color()
    write_run([1.0], sn_layers=()), write_run([1.0])
    [lines] = drawn(figures.by_game, 1)
    assert lines["SN[-3]"].get_color() == alone and len({line.get_color() for line in lines.values()}) == 3


@pytest.mark.parametrize(
    ("name", "flags", "expected"),
    [
        (
            "optimisers",
            "--conv-layers 1 --conv-width 8 --fc-width 8 --optimizer-eps 0.01",
            "optimisers sorted-settings",
        ),
        ("long", "", "network-size"),
        ("regularisers", "--conv-width 8 --fc-width 8", "network-size regularisers"),
        ("lipschitz", "", "lipschitz"),
        ("schedulers", "--conv-layers 2 --conv-width 8 --fc-width 8", "schedulers"),
    ],
)
def test_each_experiment_gets_the_papers_view(name, flags, expected):
    for run in plan(name, ["breakout"], [1], flags.split(), Path("runs")):
        write_run([1.0, 2.0], load(run.script), **vars(run.args) | {"total_timesteps": 200})
    names = {picture.name for picture in figures.pictures(find_agents(collect(Path("runs")).runs), 0)}
    assert names - {"across-minatar"} - ({"network-size"} if name == "schedulers" else set()) == set(expected.split())


def test_real_runs_of_both_suites_are_reported():
    best = [max(row["mean_return"] for row in rows(train(script, run_dir=None))) for script in (c51, minatar)]
    page = run_report(setups=2)
    assert table("runs")["best"].tolist() == pytest.approx(best)
    for name in ("across-atari", "across-minatar", "returns-1", "radii-2", "rank-2", "smoothness-1"):
        assert f"({name}.png)" in page and Image.open(f"out/{name}.png").width >= 600


@each_script()
def test_watch_shows_the_saved_network_playing(script, monkeypatch):
    folder, act, biases = train(script, game="seaquest", total_timesteps=24, eval_steps=0), script.act, []
    monkeypatch.setattr(script, "act", lambda net, *rest: biases.append(net.output.bias) or act(net, *rest))
    watch.watch(watch.Options(folder, steps=40))
    frames = [frame.convert("RGB").tobytes() for frame in ImageSequence.Iterator(Image.open(folder / "agent.gif"))]
    assert len(set(frames)) > 2 and biases[0].any()  # an untrained network's biases are zero


def test_watch_refuses_a_folder_without_a_model():
    with pytest.raises(SystemExit, match="no trained agent.*model.pt"):
        watch.watch(watch.Options(write_run([1.0])))
