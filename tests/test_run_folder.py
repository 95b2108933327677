"""Flags, errors, the run folder and resuming."""

import json
import os
import shutil
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
import tyro

from tests.helpers import (
    ROOT,
    adam,
    assert_identical,
    c51,
    contents,
    curves,
    each_script,
    edited,
    minatar,
    rmsprop,
    rows,
    schedulers,
    start,
    state_of,
    toy,
    train,
    wait_until,
    weights,
)
from tools.scripts import as_flags, load_copy


def assert_same_run(actual, expected):
    assert_identical(weights(actual), weights(expected))
    assert rows(actual) == rows(expected)
    shown, wanted = curves(actual), curves(expected)
    assert shown.pop("charts/SPS")[-1][0] == wanted.pop("charts/SPS")[-1][0] and shown == wanted


def command(script, **settings):
    return ["-m", script.SCRIPT, *as_flags(toy(script, **settings))]


def test_a_run_folder_holds_what_the_docs_say(capsys):
    folder = train(minatar, total_timesteps=90)
    config = json.loads((folder / "config.json").read_text())
    assert (config["script"], config["format"], config["step"]) == ("dqn_sn_minatar", 1, 90)
    assert config["settings"].keys() == vars(minatar.Args()).keys() and config["versions"]["numpy"] == np.__version__
    assert [row["step"] for row in rows(folder)] == [40, 80, 90]
    header = "step,mean_return,episodes,radius_-3,radius_-2,radius_-1,effective_rank,jacobian_norm"
    assert list(rows(folder)[0]) == header.split(",")
    assert_identical(torch.load(folder / "checkpoint.pt", weights_only=True)["network"], weights(folder))
    tags = "charts/episodic_return charts/episodic_length charts/SPS losses/td_loss losses/q_values probes/radius_-2"
    assert set(tags.split()) < curves(folder).keys()
    assert curves(folder)["eval/episodic_return"] == [
        (r["step"], pytest.approx(r["mean_return"])) for r in rows(folder)
    ]
    out, err = capsys.readouterr()
    assert len(out.splitlines()) == 1 + 3 + 3 and err == ""  # no progress bar in a log


def test_the_logged_return_is_the_mean_of_the_games_since_the_last_log(monkeypatch):
    ended, restart = [], minatar.Game.restart

    def recorded(game):
        ended.extend([(game.score, game.steps)] if getattr(game, "over", False) else [])
        restart(game)

    monkeypatch.setattr(minatar.Game, "restart", recorded)
    shown = curves(train(minatar, total_timesteps=200, eval_frequency=200, eval_steps=0))
    score, length = np.mean(ended, axis=0)
    assert shown["charts/episodic_return"] == [(200, pytest.approx(score))] and score > 0
    assert shown["charts/episodic_length"] == [(200, pytest.approx(length))]


def test_no_evaluation_writes_no_row():
    assert rows(train(minatar, eval_steps=0)) == []


@pytest.mark.parametrize(
    ("flags", "name"),
    [
        ("--total-timesteps 5 --threads 3 --device cuda", "breakout__seed1"),
        ("--sn-layers --seed 3 --game Space-Invaders", "space_invaders__sn-layers=none__seed3"),
        ("--sn-layers -3 -2 -3 --gamma 0.9", "breakout__sn-layers=-2,-3__gamma=0.9__seed1"),
        ("--sn-layers -2 -2 --learning-rate 25e-5 --game MinAtar/Asterix-v0", "asterix__seed1"),
    ],
)
def test_the_folder_is_named_after_what_differs_from_the_defaults(flags, name):
    args = minatar.tidy(tyro.cli(minatar.Args, args=flags.split()))
    assert minatar.run_path(args) == Path("runs/dqn_sn_minatar", name)


def test_long_names_fit_the_file_system_and_stay_distinct():
    settings = {"run_dir": None, "learning_rate": 1 / 3000, "gamma": 2 / 3, "end_e": 1 / 3}
    assert train(minatar, penalty_coef=0.1, **settings) != train(minatar, penalty_coef=0.2, **settings)


def test_on_windows_the_longest_default_path_leaves_room_for_a_home_folder(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    path = schedulers.run_path(schedulers.Args(**toy(schedulers, run_dir=None, seed=2**32 - 1)))
    assert len(str(path / "events.out.tfevents.1798900000.DESKTOP-1234567.12345.0")) <= 260 - 60


@pytest.mark.parametrize("name", ["MsPacman", "ms pacman", "ALE/MsPacman-v5", "MsPacmanNoFrameskip-v4", "MS_PACMAN"])
def test_atari_games_are_known_by_their_gymnasium_ids(name):
    assert adam.tidy(adam.Args(game=name)).game == "ms_pacman"


BAD_FLAGS = """
--game pong; --sn-layers -4; --sn-layers 0; --sn-layers 2; --eval-frequency 0; --train-frequency 0; --seed -1;
--target-network-frequency 0; --gamma 1.5; --eval-e -0.1; --end-e nan; --learning-rate 0; --learning-rate inf;
--buffer-size 0; --device cuda:99; --device gpu; --threads 0; --conv-layers 5; --fc-width 0; --lipschitz 0;
--eval-steps -1; --total-timesteps 0; --max-episode-steps 0; --optimizer-eps 0; --penalty-coef -1;
--gradient-penalty sum --batch-norm; --batch-size 1 --batch-norm;
--fc-width 100000000; --conv-width 1000000; --threads 100000; --batch-size 100000000; --buffer-size 10000000000000
"""
BAD = [(minatar, flags.strip()) for flags in BAD_FLAGS.split(";")]
BAD += [(adam, "--game combat"), (adam, "--sn-layers -6"), (adam, "--buffer-size 10000000000")]
BAD += [
    (c51, "--n-atoms 1"),
    (c51, "--n-atoms 100000"),
    (c51, "--v-min 10"),
    (c51, "--v-max inf"),
    (schedulers, "--sn-layers -4"),
]


@pytest.mark.parametrize(("script", "flags"), BAD, ids=[flags for _, flags in BAD])
def test_a_bad_value_is_refused_by_name_and_leaves_nothing(script, flags):
    args = tyro.cli(script.Args, args=["--total-timesteps", "1", "--eval-steps", "0", *flags.split()])
    with pytest.raises(SystemExit, match=f"^{flags.split()[0]} must be"):
        script.train(args)
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("script", "name", "value"),
    [(minatar, "optimizer", "RMSprop"), (minatar, "gradient_penalty", "all"), (schedulers, "scheduler", "mulEps")],
)
def test_a_choice_that_comes_from_python_is_checked_too(script, name, value):
    with pytest.raises(SystemExit, match=f"--{name.replace('_', '-')} must be one of .*, not {value}"):
        train(script, **{name: value})


def test_help_and_folder_names_survive_a_cp1252_pipe():
    shutil.copy(ROOT / "spectral_schedulers_minatar.py", "ρ.py")
    options = {"env": os.environ | {"PYTHONIOENCODING": "cp1252"}, "encoding": "cp1252"}
    asking, training = (
        start("ρ.py", "--help", **options),
        start("ρ.py", *as_flags(toy(schedulers, run_dir="ρ")), **options),
    )
    assert "Spectral schedulers" in asking.communicate()[0] and asking.returncode == 0
    assert "from step 0" in training.communicate()[0] and len(rows("ρ")) == 2


def test_a_lone_copy_runs_and_an_error_is_one_line():
    shutil.copy(ROOT / "dqn_sn_minatar.py", "agent.py")
    good = start("-I", "agent.py", *as_flags(toy(minatar)))
    bad = start("-I", "agent.py", "--game", "pong")
    message = "--game must be one of asterix, breakout, freeway, seaquest, space_invaders, not pong\n"
    assert bad.communicate() == ("", message) and bad.returncode == 1
    assert good.communicate()[1] == "" and len(rows("run")) == 2


@pytest.mark.parametrize(
    ("script", "settings"),
    [(minatar, {"batch_norm": True}), (minatar, {"optimizer": "rmsprop", "sn_layers": (-2, -3), "lipschitz": 1.0})]
    + [(schedulers, {"scheduler": name}) for name in ("div-out", "div-grad", "mul-eps", "sn")],
)
def test_an_extended_run_equals_one_left_alone(script, settings):
    for total in (40, 80, 120):
        train(script, total_timesteps=total, **settings)
    assert_same_run("run", train(script, total_timesteps=120, run_dir="alone", **settings))


@each_script([minatar, adam, rmsprop, c51])
def test_a_run_killed_with_sigkill_ends_like_one_left_alone(script):
    settings = {"eval_frequency": 1500, "total_timesteps": 7500} if script is minatar else {}
    process = start(*command(script, **settings))
    wait_until(Path("run/checkpoint.pt").exists, process)
    if script is minatar:  # until it has logged past its checkpoint
        wait_until(lambda: curves("run")["charts/episodic_return"][-1][0] > 1500, process)
    process.kill()
    process.communicate()
    assert json.loads(Path("run/config.json").read_text())["step"] < toy(script, **settings)["total_timesteps"]
    assert_same_run(train(script, **settings), train(script, run_dir="alone", **settings))


@pytest.mark.parametrize("writes", range(1, 9))
def test_a_crash_between_any_two_files_loses_and_doubles_nothing(monkeypatch, writes):
    write, written = minatar.RunFolder.write, []

    def crashing(run, name, content):
        if len(written) == writes:
            raise KeyboardInterrupt
        written.append(write(run, name, content))

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(minatar.RunFolder, "write", crashing)
        train(minatar)
    assert_same_run(train(minatar), train(minatar, run_dir="alone"))
    assert json.loads(Path("run/config.json").read_text())["step"] == 80


def test_a_second_process_is_refused():
    long = command(minatar, total_timesteps=10**7, eval_frequency=10**7)
    first = start(*long)
    try:
        first.stdout.readline()
        second = start(*long)
        assert second.communicate(timeout=120)[1].startswith("Another process") and second.returncode == 1
    finally:
        first.kill()


INTERRUPT_A_SAVE = """
import io, pathlib, runpy, signal, sys

class Interrupted(io.BufferedWriter):
    def write(self, data):
        if self.tell() > 5000:
            signal.raise_signal(signal.SIGINT)
        return super().write(data)

open = pathlib.Path.open
pathlib.Path.open = lambda path, *a, **k: (
    Interrupted(io.FileIO(path, "w")) if path.name == "checkpoint.pt.tmp" else open(path, *a, **k)
)
runpy.run_module("dqn_sn_minatar", run_name="__main__", alter_sys=True)
"""


def test_ctrl_c_inside_a_save_is_a_stop_that_leaves_the_last_checkpoint():
    before = contents(train(minatar, total_timesteps=40))
    process = start("-c", INTERRUPT_A_SAVE, *as_flags(toy(minatar)))
    assert process.communicate()[1].startswith("Stopped.") and process.returncode == 130
    assert contents("run")["checkpoint.pt"] == before["checkpoint.pt"] and not list(Path("run").glob("*.tmp"))


def test_a_closed_pipe_is_named_and_loses_no_period():
    process = start(*command(minatar, total_timesteps=10**6, eval_frequency=1000))
    for _ in range(4):  # the folder and its three layers
        process.stdout.readline()
    process.stdout.close()
    message = process.stderr.read()
    assert message.startswith("Stopped, because the output was closed") and message.count("\n") == 1
    assert process.wait() == 1 and rows("run")[-1]["step"] == curves("run")["charts/epsilon"][-1][0] >= 1000


def test_a_results_file_that_a_spreadsheet_holds_open_costs_nothing(monkeypatch, capsys):
    train(minatar, total_timesteps=40)
    replace = Path.replace

    def as_on_windows(path, target):
        if target.name == "results.csv":
            raise PermissionError(13, "Access is denied", str(path), None, str(target))
        return replace(path, target)

    with monkeypatch.context() as patch, Path("run/results.csv").open():
        if os.name != "nt":
            patch.setattr(Path, "replace", as_on_windows)
        train(minatar, total_timesteps=120)
    assert "results.csv is in use" in capsys.readouterr().out and len(rows("run")) == 1
    assert_same_run(train(minatar, total_timesteps=120), train(minatar, total_timesteps=120, run_dir="alone"))


def test_a_failed_write_leaves_the_last_checkpoint():
    resource = pytest.importorskip("resource", reason="Windows has no limit on a file's size")
    before = contents(train(minatar, total_timesteps=40))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before["checkpoint.pt"]) // 2, limits[1]))
    try:
        with pytest.raises(OSError, match="File too large"):
            train(minatar)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents("run")["checkpoint.pt"] == before["checkpoint.pt"] and not list(Path("run").glob("*.tmp"))
    assert_same_run(train(minatar), train(minatar, run_dir="alone"))


def test_divergence_ends_the_run_and_leaves_the_last_good_checkpoint():
    with pytest.raises(SystemExit, match="not finite at step 80"):
        train(minatar, optimizer="sgd", learning_rate=1e12, learning_starts=40, sn_layers=())
    assert torch.load("run/checkpoint.pt", weights_only=True)["step"] == 40
    assert all(tensor.isfinite().all() for tensor in weights("run").values())


def test_weights_that_the_last_update_ruins_are_never_saved(monkeypatch):
    """The loss is taken before the step, so it is still finite."""
    backpropagate, calls = minatar.backpropagate, []

    def ruinous(args, network, *rest):
        calls.append(backpropagate(args, network, *rest))
        if len(calls) == (80 - 16) // 4:
            network.output.weight.data[0, 0] = torch.inf
        return calls[-1]

    monkeypatch.setattr(minatar, "backpropagate", ruinous)
    with pytest.raises(SystemExit, match="not finite at step 80"):
        train(minatar, eval_steps=0)
    assert all(tensor.isfinite().all() for tensor in weights("run").values())


def test_a_folder_in_format_1_resumes_with_its_rows_weights_optimiser_and_replay(monkeypatch):
    shutil.copytree(ROOT / "tests/fixtures/format-1", "run")
    settings = json.loads(Path("run/config.json").read_text())["settings"]
    old, old_rows, loaded = torch.load("run/checkpoint.pt", weights_only=True), rows("run"), {}
    load = minatar.RunFolder.load

    def recorded(run):
        load(run)
        loaded.update({name: state_of(part) for name, part in run.parts.items()})
        loaded["replay"] = [torch.tensor(array) for array in run.replay.arrays]

    monkeypatch.setattr(minatar.RunFolder, "load", recorded)
    minatar.train(minatar.Args(**settings | {"total_timesteps": 120}))
    assert_identical([loaded["network"], loaded["target"]], [old["network"], old["target"]])
    assert_identical(loaded["optimizer"]["state"], old["optimizer"]["state"])
    assert_identical(loaded["replay"], [torch.cat(pieces) for pieces in old["replay"]])
    assert rows("run")[:2] == old_rows and rows("run")[2]["step"] == 120


def test_a_renamed_copy_has_folders_of_its_own():
    original = train(minatar, run_dir=None)
    copy = train(edited("double_dqn.py"), run_dir=None)
    config = json.loads((copy / "config.json").read_text())
    assert copy == Path("runs/double_dqn", original.name)
    assert (config["script"], config["origin"]) == ("double_dqn", "dqn_sn_minatar")
    with pytest.raises(SystemExit, match="Other code made"):
        train(edited("double_dqn.py"), run_dir=str(original))


NEW_FLAG = ("    seed: int = 1", "    tilt: tuple[float, ...] = (0.5,)\n    seed: int = 1")


@pytest.mark.parametrize(
    ("before", "after", "cause"),
    [([], [("F.mse_loss", "F.huber_loss")], "mine.py"), ([], [NEW_FLAG], "--tilt"), ([NEW_FLAG], [], "--tilt")],
)
def test_a_script_that_was_edited_is_refused_until_it_is_forced(before, after, cause):
    made = contents(train(edited("mine.py", *before)))
    script = edited("mine.py", *after)
    for total in (80, 120):
        with pytest.raises(SystemExit, match=f"Other code made run .*{cause}.*--run-dir.*--force-resume"):
            train(script, total_timesteps=total)
    with pytest.raises(SystemExit, match="holds a run with --gamma=0.99"):
        train(script, total_timesteps=120, gamma=0.5, force_resume=True)
    assert contents("run") == made
    train(script, total_timesteps=120, force_resume=True)
    assert len(rows(train(script, total_timesteps=160))) == 4


def test_a_new_flag_is_refused_also_in_a_folder_without_a_fingerprint():
    shutil.copytree(ROOT / "tests/fixtures/format-1", "run")
    script = edited("dqn_sn_minatar.py", NEW_FLAG)
    with pytest.raises(SystemExit, match="only one has --tilt"):
        script.train(script.Args(**json.loads(Path("run/config.json").read_text())["settings"]))


def test_forcing_weights_of_another_shape_changes_nothing():
    made = contents(train(minatar))
    script = edited("wide.py", ("SpectralLinear(args.fc_width, n_actions)", "SpectralLinear(args.fc_width, 7)"))
    with pytest.raises(SystemExit, match="does not fit this code"):
        train(script, total_timesteps=120, force_resume=True)
    assert contents("run") == made


def test_windows_line_ends_make_no_other_code():
    Path("mine.py").write_bytes(
        (ROOT / "dqn_sn_minatar.py").read_text(encoding="utf-8").encode().replace(b"\n", b"\r\n")
    )
    assert load_copy(Path("mine.py").absolute()).FINGERPRINT == minatar.FINGERPRINT


def test_a_finished_run_is_left_alone_and_other_settings_are_refused(capsys):
    before = contents(train(minatar))
    train(minatar, total_timesteps=40, threads=2)
    assert "already reached step 80" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="with --seed=1 --gamma=0.99"):
        train(minatar, total_timesteps=120, gamma=0.9, seed=2)
    with pytest.raises(SystemExit, match="Other code made"):
        train(schedulers, total_timesteps=120)
    assert contents("run") == before


def test_a_run_without_its_checkpoint_is_never_overwritten():
    (train(minatar) / "checkpoint.pt").unlink()
    before = contents("run")
    train(minatar)
    with pytest.raises(SystemExit, match="checkpoint.pt is missing"):
        train(minatar, total_timesteps=120)
    assert contents("run") == before


def test_a_damaged_checkpoint_gets_a_message():
    path = train(minatar) / "checkpoint.pt"
    path.write_bytes(path.read_bytes()[:1000])
    with pytest.raises(SystemExit, match="checkpoint.pt is missing, damaged"):
        train(minatar, total_timesteps=120)


@pytest.mark.parametrize(("name", "text"), [("model.pt", "mine"), ("config.json", "{}"), ("config.json", "[")])
def test_other_peoples_files_are_never_overwritten(name, text):
    Path("run").mkdir()
    Path("run", name).write_text(text)
    with pytest.raises(SystemExit, match="holds no run"):
        train(minatar)
    assert contents("run") == {name: text.encode()}


def test_a_short_atari_run_saves_only_the_filled_part_of_its_replay():
    folder = train(adam, buffer_size=100_000, total_timesteps=10, eval_steps=0)
    assert (folder / "checkpoint.pt").stat().st_size < 15e6  # two networks of 6.8 MB


def test_loading_frees_each_piece_of_the_replay_before_the_next(monkeypatch):
    train(minatar)
    load, numpy, pieces, alive = torch.load, torch.Tensor.numpy, [], []

    def watched(*arguments, **options):
        checkpoint = load(*arguments, **options)
        pieces.extend(map(weakref.ref, checkpoint["replay"][0]))
        return checkpoint

    monkeypatch.setattr(torch, "load", watched)
    monkeypatch.setattr(torch.Tensor, "numpy", lambda x: alive.append(sum(p() is not None for p in pieces)) or numpy(x))
    train(minatar, total_timesteps=81)
    assert alive[:16] == list(range(16, 0, -1))
