"""Flags, errors, the run folder and resuming."""

import json
import resource
import shutil
import signal
import time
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
    minatar,
    rmsprop,
    rows,
    schedulers,
    start,
    toy,
    train,
    weights,
)
from tools.scripts import as_flags


def assert_same_run(actual, expected):
    assert_identical(weights(actual), weights(expected))
    assert rows(actual) == rows(expected)
    shown, wanted = curves(actual), curves(expected)
    assert shown.pop("charts/SPS")[-1][0] == wanted.pop("charts/SPS")[-1][0] and shown == wanted


def command(script, **settings):
    return ["-m", script.SCRIPT, *as_flags(toy(script, **settings))]


def wait_until(condition, process):
    while not condition():
        assert process.poll() is None, process.communicate()
        time.sleep(0.005)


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
    assert len(out.splitlines()) == 1 + 3 and err == ""  # no progress bar in a log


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


@pytest.mark.parametrize("name", ["MsPacman", "ms pacman", "ALE/MsPacman-v5", "MsPacmanNoFrameskip-v4", "MS_PACMAN"])
def test_atari_games_are_known_by_their_gymnasium_ids(name):
    assert adam.tidy(adam.Args(game=name)).game == "ms_pacman"


BAD_FLAGS = """
--game pong; --sn-layers -4; --sn-layers 0; --sn-layers 2; --eval-frequency 0; --train-frequency 0; --seed -1;
--target-network-frequency 0; --gamma 1.5; --eval-e -0.1; --end-e nan; --learning-rate 0; --learning-rate inf;
--buffer-size 31; --device cuda:99; --device gpu; --threads 0; --conv-layers 5; --fc-width 0; --lipschitz 0;
--eval-steps -1; --total-timesteps 0; --max-episode-steps 0; --optimizer-eps 0; --penalty-coef -1;
--gradient-penalty sum --batch-norm; --batch-size 1 --batch-norm
"""
BAD = [(minatar, flags.strip()) for flags in BAD_FLAGS.split(";")]
BAD += [(adam, "--game combat"), (adam, "--sn-layers -6"), (adam, "--buffer-size 10000000000")]
BAD += [(c51, "--n-atoms 1"), (c51, "--v-min 10"), (c51, "--v-max inf"), (schedulers, "--sn-layers -4")]


@pytest.mark.parametrize(("script", "flags"), BAD, ids=[flags for _, flags in BAD])
def test_a_bad_value_is_refused_by_name_and_leaves_nothing(script, flags):
    args = tyro.cli(script.Args, args=["--total-timesteps", "1", "--eval-steps", "0", *flags.split()])
    with pytest.raises(SystemExit, match=f"^{flags.split()[0]} must be"):
        script.train(args)
    assert not list(Path().iterdir())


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


def test_a_second_process_is_refused_and_ctrl_c_is_no_traceback():
    long = command(minatar, total_timesteps=10**7, eval_frequency=10**7)
    first = start(*long, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler))
    try:
        first.stdout.readline()
        second = start(*long)
        assert second.communicate(timeout=120)[1].startswith("Another process") and second.returncode == 1
        first.send_signal(signal.SIGINT)
        assert first.communicate(timeout=60)[1].startswith("Stopped.") and first.returncode == 130
    finally:
        first.kill()


def test_a_failed_write_leaves_the_last_checkpoint():
    before = contents(train(minatar, total_timesteps=40))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before["checkpoint.pt"]) // 2, limits[1]))
    try:
        with pytest.raises(SystemExit, match="Could not write run/checkpoint.pt: .*File too large"):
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


def test_a_finished_run_is_left_alone_and_other_settings_are_refused(capsys):
    before = contents(train(minatar))
    train(minatar, total_timesteps=40, threads=2)
    assert "already reached step 80" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="with --seed=1 --gamma=0.99"):
        train(minatar, total_timesteps=120, gamma=0.9, seed=2)
    with pytest.raises(SystemExit, match="no run of spectral_schedulers_minatar"):
        train(schedulers, total_timesteps=120)
    assert contents("run") == before


def test_a_run_without_its_checkpoint_is_never_overwritten():
    (train(minatar) / "checkpoint.pt").unlink()
    before = contents("run")
    train(minatar)
    with pytest.raises(SystemExit, match="checkpoint.pt was deleted"):
        train(minatar, total_timesteps=120)
    assert contents("run") == before


def test_a_damaged_checkpoint_gets_a_message():
    path = train(minatar) / "checkpoint.pt"
    path.write_bytes(path.read_bytes()[:1000])
    with pytest.raises(SystemExit, match="checkpoint.pt is damaged"):
        train(minatar, total_timesteps=120)


@pytest.mark.parametrize(("name", "text"), [("model.pt", "mine"), ("config.json", "{}"), ("config.json", "[")])
def test_other_peoples_files_are_never_overwritten(name, text):
    Path("run").mkdir()
    Path("run", name).write_text(text)
    with pytest.raises(SystemExit, match="holds no run of"):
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
