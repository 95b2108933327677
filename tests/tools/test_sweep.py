import json
import os
import shlex
import signal
import subprocess
from pathlib import Path
from unittest.mock import Mock

import psutil
import pytest
import torch
import tyro

from tests.helpers import (
    assert_identical,
    contents,
    edited,
    minatar,
    needs_signals,
    rows,
    start,
    train,
    wait_until,
    weights,
)
from tools.experiments import EXPERIMENTS, Experiment
from tools.scripts import as_flags, load
from tools.sweep import workers
from tools.sweep.__main__ import Options, sweep
from tools.sweep.folders import disk_needed
from tools.sweep.plan import Selection, plan

NEW_FLAGS = ("    seed: int = 1", "    tilt: float = 0.5\n    double: bool = False\n    seed: int = 1")
ONE_PAIR = {"games": ("breakout",), "seeds": (1,)}
TOY = as_flags({"total_timesteps": 80, "eval_frequency": 40, "learning_starts": 16, "eval_steps": 30, "conv_width": 4})
SIZES = {  # agents × games × seeds, from Appendices A to C
    "headline": 2 * 4 * 10,
    "lab": 4 * 1 * 3,
    "lab-scheduler": 3 * 1 * 3,
    "headline-schedulers": 5 * 4 * 3,
    "asterix-rates": 4 * 2 * 3,
    "asterix-rivals": 5 * 3,
    "asterix-all-hidden": 4 * 3,
    "norm-gradient": 2 * 4 * 3,
    "optimisers": 6 * 3 * (8 * 5 + 7 * 6 + 7) * 4 * 2,
    "capacity": 4 * (4 + 7 + 7) * 4 * 10,
    "smoothness": 4 * (4 + 7 + 7) * 4 * 10,
    "regularisers": 6 * (3 + 3 * 3) * 4 * 10,
    "lipschitz": (1 + 6 * 3) * 4 * 10,
    "long": 4 * 4 * 4 * 10,
    "schedulers": (4 * 3 + (2 + 2 + 3 + 3) * 4) * 4 * 10,
    "atari": (4 + 4 + 2) * 54,
    "rank": 4 * 10,
}


def planned(name, *flags, **selection):
    return plan(name, Selection(**selection), flags, Path("runs"))


@pytest.mark.parametrize("name", SIZES)
def test_each_grid_has_the_papers_size(name):
    assert len(planned(name)) == SIZES[name]


def test_the_optimiser_grid_spans_table_4():
    agents = EXPERIMENTS["optimisers"].agents
    for optimizer, rate, eps in [("adam", 0.00215, 0.01), ("rmsprop", 0.001, 0.0316)]:
        own = [(agent["learning_rate"], agent["optimizer_eps"]) for agent in agents if agent["optimizer"] == optimizer]
        assert (min(own), max(own)) == ((0.00001, 0.0001), (rate, eps))


def test_experiments_share_their_common_runs():
    paths = {
        name: {run.path for run in planned(name, seeds=[1])} for name in ("headline", "schedulers", "atari", "rank")
    }
    assert paths["headline"] < paths["schedulers"] and paths["rank"] < paths["atari"]


@pytest.mark.parametrize(("name", "shared"), [("headline-schedulers", 8), ("asterix-rates", 2), ("asterix-rivals", 2)])
def test_the_smaller_experiments_compare_with_the_headlines_own_runs(name, shared):
    ours, headline = ({run.path for run in planned(each, seeds=[1])} for each in (name, "headline"))
    assert len(ours & headline) == shared


def test_the_labs_experiments_share_the_pair_and_take_at_most_8_million_steps():
    steps = {run.path: run.args.total_timesteps for name in ("lab", "lab-scheduler") for run in planned(name)}
    assert len(steps) == 15 and sum(steps.values()) <= 8_000_000


def test_a_flag_overrides_the_grid_even_at_its_default():
    runs = planned("long", "--total-timesteps=5000000", "--sn-layers", "-2", games=["Space Invaders"], seeds=[7, 7])
    assert len(runs) == 4 and {(run.args.total_timesteps, run.args.game) for run in runs} == {(5e6, "space_invaders")}


def test_a_grid_crosses_an_experiment_with_any_flag_of_a_copy():
    edited("my code/mine.py", NEW_FLAGS)
    grid = ("Learning_Rate=1e-4,1e-3,", "tilt=-0.1, 0.9", "double=TRUE,false", "lipschitz=none,2")
    runs = planned("headline", script=Path("my code/mine.py"), grid=grid, **ONE_PAIR)
    assert [(r.args.sn_layers, r.args.learning_rate, r.args.tilt, r.args.double, r.args.lipschitz) for r in runs] == [
        (layers, rate, tilt, double, lipschitz)
        for layers in [(), (-2,)]
        for rate in (1e-4, 1e-3)
        for tilt in (-0.1, 0.9)
        for double in (True, False)
        for lipschitz in (None, 2)
    ]
    assert {run.path.parent for run in runs} == {Path("runs/mine")}
    runs = planned("headline", grid=("sn-layers=none,-3,-2 -3",), **ONE_PAIR)
    assert [run.args.sn_layers for run in runs] == [(), (-3,), (-2, -3)]


def test_a_copy_takes_the_place_of_its_origin_alone():
    edited("mine.py")
    scripts = {run.script.SCRIPT for run in planned("schedulers", script=Path("mine.py"), **ONE_PAIR)}
    assert scripts == {"mine", "spectral_schedulers_minatar"}
    with pytest.raises(SystemExit, match="copy of dqn_sn_minatar.py, which rank does not run"):
        planned("rank", script=Path("mine.py"))


@pytest.mark.parametrize("name", ["my_lr", "My-LR"])
def test_an_experiment_that_a_user_adds_is_found_by_its_name(monkeypatch, name):
    monkeypatch.setitem(EXPERIMENTS, "my_lr", Experiment([{"learning_rate": 0.5}], ["asterix"], 1))
    assert [run.args.learning_rate for run in planned(name)] == [0.5]


def test_a_dry_run_prints_commands_that_a_shell_and_the_script_read_back(capsys):
    options = Options("regularisers", Path("-my runs; $(x)"), dry_run=True, games=("asterix",), seeds=(3,))
    sweep(options, ["--conv-layers", "2"])
    lines, runs = capsys.readouterr().out.splitlines(), plan(options.name, options, ["--conv-layers=2"], options.root)
    for line, run in list(zip(lines, runs, strict=True))[:12]:
        _, script, *flags = shlex.split(line)
        args = tyro.cli(load(Path(script).stem).Args, args=flags)
        assert vars(args) == vars(run.args) | {"run_dir": str(run.path)}
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("options", "flags", "message"),
    [
        ({"name": "nothing"}, [], "Choose from headline"),
        ({"games": ("pong",)}, [], "--game must be"),
        ({}, ["--gamma", "2"], "--gamma must be"),
        ({}, ["--sn-layers", "-4"], "--sn-layers must be"),
        ({}, ["--seed", "2"], "--seeds"),
        ({}, [*TOY, "--device", "cuda:99"], "--device must be"),
        ({}, ["--buffer-size", str(10**12), "--total-timesteps", str(10**12)], "does not fit.*--no-keep-checkpoints"),
        ({"workers": 0}, [], "--workers"),
        ({"name": "atari", "workers": 500}, [], "--workers"),
        ({"script": Path("absent.py")}, [], "--script must be"),
        ({"grid": ("tilt=1,2",)}, [], "--grid takes"),
        ({"grid": ("gamma=",)}, [], "--grid takes"),
        ({"grid": ("batch-norm=0,1",)}, [], "true and false"),
        ({"grid": ("gamma=0.5,0.9",)}, ["--gamma", "0.1"], "elsewhere too"),
        ({"on_slurm": True, "slurm": workers.Slurm(options=("qos=a\nrm x",))}, [], "--slurm.options"),
    ],
)
def test_bad_input_is_refused_before_any_run(options, flags, message):
    with pytest.raises(SystemExit, match=message):
        sweep(Options(**{"name": "headline"} | options), flags)
    assert not list(Path().iterdir())


def by_hand(run, **settings):
    return train(run.script, **vars(run.args) | {"run_dir": str(run.path)} | settings)


def test_the_disk_that_a_sweep_announces_is_what_its_runs_take():
    flags = ["--total-timesteps", "6000", "--eval-steps", "0", "--buffer-size", "4000", "--learning-starts", "5990"]
    runs = planned("headline", *flags, games=("breakout", "seaquest"), seeds=(1,))
    announced = disk_needed(runs, workers=1, keep_checkpoints=True)
    sizes = [{name: len(data) for name, data in contents(by_hand(run)).items()} for run in runs]
    while_saving = max(folder["checkpoint.pt"] for folder in sizes)
    assert announced == pytest.approx(sum(sum(folder.values()) for folder in sizes) + while_saving, rel=0.03)


def test_a_sweep_goes_past_a_failure_resumes_skips_and_extends(capsys):
    options = Options("headline", workers=2, games=("breakout", "asterix"), seeds=(1,))
    broken, halfway, *finished = plan("headline", options, TOY, Path("runs"))
    broken.path.mkdir(parents=True)
    (broken.path / "config.json").write_text("{}")
    by_hand(halfway, total_timesteps=40)
    before = [contents(by_hand(run, total_timesteps=120)) for run in finished]
    with pytest.raises(SystemExit, match="1 of 2 runs failed"):
        sweep(options, TOY)
    assert f"{broken.path / 'log.txt'}\n    {broken.path} holds no run" in capsys.readouterr().err
    assert "from step 40 to 80" in (halfway.path / "log.txt").read_text()

    (broken.path / "config.json").unlink()
    sweep(options, [*TOY, "--total-timesteps", "120"])
    assert_identical(weights(halfway.path), weights(by_hand(halfway, total_timesteps=120, run_dir="alone")))
    assert [contents(run.path) for run in finished] == before and len(rows(broken.path)) == 3


def test_only_the_checkpoint_of_a_run_that_the_sweep_brought_to_its_end_is_deleted():
    options = Options("headline", keep_checkpoints=False, workers=2, games=("breakout", "asterix"), seeds=(1,))
    new, longer, *finished = plan("headline", options, TOY, Path("runs"))
    for run in finished:
        by_hand(run)
    file = by_hand(longer, total_timesteps=40) / "config.json"  # stopped on its way to 120
    file.write_text(file.read_text().replace('"total_timesteps": 40', '"total_timesteps": 120'))
    sweep(options, TOY)
    assert {file.parent for file in Path("runs").rglob("checkpoint.pt")} == {run.path for run in (longer, *finished)}
    assert len(rows(new.path)) == len(rows(longer.path)) == 2


def test_a_copys_runs_are_refused_after_an_edit_until_the_sweep_is_forced():
    edited("my code/mine.py")
    options = Options("headline", workers=2, script=Path("my code/mine.py"), **ONE_PAIR)
    folders = [by_hand(run) for run in plan("headline", options, TOY, Path("runs"))]
    script = edited("my code/mine.py", NEW_FLAGS)
    with pytest.raises(SystemExit, match="Other code made .*--root, or --force-resume"):
        sweep(options, TOY)
    options.force_resume = True
    sweep(options, [*TOY, "--total-timesteps", "120"])
    configs = [json.loads((folder / "config.json").read_text()) for folder in folders]
    assert [(config["step"], config["fingerprint"]) for config in configs] == [(120, script.FINGERPRINT)] * 2


def test_local_workers_each_keep_to_a_gpu_of_their_own(monkeypatch):
    commands = []

    def popen(command, **options):
        commands.append(command)
        polls = iter([None] * 3 * (len(commands) == 1) + [1])  # the first run takes longest
        return Mock(poll=lambda: next(polls), returncode=1)

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(subprocess, "Popen", popen)
    with pytest.raises(SystemExit, match="4 of 4"):
        sweep(Options("headline", workers=2, games=("breakout",), seeds=(1, 2)), [*TOY, "--device", "cuda"])
    assert [tyro.cli(minatar.Args, args=command[2:]).device for command in commands] == ["cuda:0"] + ["cuda:1"] * 3


def command_line(process):
    try:
        return process.cmdline()
    except psutil.NoSuchProcess:
        return []


@needs_signals
@pytest.mark.parametrize("name", ["SIGINT", "SIGHUP"])
def test_workers_are_bounded_a_killed_one_stops_no_other_and_a_signal_leaves_none(name):
    def started():
        return len(list(Path("runs").rglob("log.txt")))

    def training():
        return [child for child in sweeper.children() if "--game" in command_line(child)]

    def as_in_a_terminal():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGHUP, signal.SIG_DFL)

    process = start("-m", "tools.sweep", "headline", "--seeds", "1", "--workers", "2", preexec_fn=as_in_a_terminal)
    sweeper = psutil.Process(process.pid)
    try:
        wait_until(lambda: started() == len(training()) == 2, process)
        training()[0].kill()
        wait_until(lambda: started() == 3 and len(training()) == 2, process)
        wait_until(lambda: sweeper.status() == psutil.STATUS_SLEEPING, process)
        family = training()
    finally:
        process.send_signal(getattr(signal, name))
    out, err = process.communicate(timeout=60)
    assert process.returncode == 130 and "Traceback" not in err and out.count("FAILED") == 1 and started() == 3
    assert not psutil.wait_procs(family, timeout=5)[1]


def test_a_closed_pipe_is_never_a_success():
    process = start("-m", "tools.sweep", "headline", "--games", "breakout", "--seeds", "1", "--workers", "1", *TOY)
    process.stdout.close()
    assert "the output was closed" in process.stderr.read().splitlines()[-1] and process.wait() == 1
    assert len(list(Path("runs").rglob("checkpoint.pt"))) == 1


@pytest.mark.skipif(os.name == "nt", reason="Windows has no Slurm, nor the SIGUSR2 that submitit needs")
def test_slurm_gets_arrays_options_and_jobs_that_can_be_queued_again_and_failures_are_listed(monkeypatch, capsys):
    arrays = []
    outcomes = iter([(None, False), (RuntimeError("cancelled"), True)] + [(None, True)] * 38)

    def handle(error, result):
        return Mock(done=lambda: True, exception=lambda: error, result=lambda: result)

    def submit_array(executor, jobs):
        arrays.append((executor._make_submission_file_text("true", "0"), jobs))
        return [handle(*next(outcomes)) for _ in jobs]

    monkeypatch.setattr("shutil.which", lambda name: name)
    monkeypatch.setattr(workers.time, "sleep", lambda seconds: None)
    monkeypatch.setattr(workers.submitit.SlurmExecutor, "submit_array", submit_array)
    slurm = workers.Slurm("long", minutes=90, cpus=4, array_size=16, options=("gres=gpu:1", "qos=a b", "exclusive"))
    with pytest.raises(SystemExit, match="2 of 40 runs failed"):
        sweep(Options("rank", on_slurm=True, slurm=slurm), ["--total-timesteps", "10"])
    assert [line.split()[1] for line in capsys.readouterr().out.splitlines()[:3]] == ["FAILED", "FAILED", "finished"]
    assert [len(jobs) for _, jobs in arrays] == [16, 16, 8]
    batch_file, [job, *_] = arrays[0]
    for flag in ("partition=long", "time=90", "cpus-per-task=4", "mem=12G", "gres=gpu:1", "qos='a b'", "exclusive"):
        assert f"#SBATCH --{flag}\n" in batch_file
    assert "--threads 4 --device cuda" in " ".join(job.arguments) and job.checkpoint().function is job
