import shlex
import signal
import time
from pathlib import Path

import psutil
import pytest
import tyro

from tests.helpers import assert_identical, contents, minatar, rows, start, train, weights
from tools import workers
from tools.experiments import EXPERIMENTS
from tools.plan import plan
from tools.scripts import as_flags, load
from tools.sweep import Options, sweep

TOY = as_flags({"total_timesteps": 80, "eval_frequency": 40, "learning_starts": 16, "eval_steps": 30, "conv_width": 4})
SIZES = {  # agents × games × seeds, from Appendices A to C
    "headline": 2 * 4 * 10,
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


def planned(name, *flags, games=(), seeds=()):
    return plan(name, games, seeds, flags, Path("runs"))


@pytest.mark.parametrize("name", EXPERIMENTS)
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


def test_a_flag_overrides_the_grid_even_at_its_default():
    runs = planned("long", "--total-timesteps=5000000", "--sn-layers", "-2", games=["Space Invaders"], seeds=[7, 7])
    assert len(runs) == 4 and {(run.args.total_timesteps, run.args.game) for run in runs} == {(5e6, "space_invaders")}


def test_a_dry_run_prints_commands_that_a_shell_and_the_script_read_back(capsys):
    root = Path("-my runs; $(x)")
    sweep(Options("regularisers", ("asterix",), (3,), root, dry_run=True), ["--conv-layers", "2"])
    lines, runs = (
        capsys.readouterr().out.splitlines(),
        plan("regularisers", ["asterix"], [3], ["--conv-layers=2"], root),
    )
    for line, run in list(zip(lines, runs, strict=True))[:12]:
        _, script, *flags = shlex.split(line)
        args = tyro.cli(load(script.removesuffix(".py")).Args, args=flags)
        assert vars(args) == vars(run.args) | {"run_dir": str(run.path)}
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("options", "flags", "message"),
    [
        (Options("nothing"), [], "Choose from headline"),
        (Options("headline", games=("pong",)), [], "--game must be"),
        (Options("headline"), ["--gamma", "2"], "--gamma must be"),
        (Options("headline"), ["--seed", "2"], "--seeds"),
        (Options("headline"), ["--device", "cuda:99"], "--device must be"),
        (Options("headline", workers=0), [], "--workers"),
        (Options("atari", workers=500), [], "--workers|--buffer-size"),
    ],
)
def test_bad_input_is_refused_before_any_run(options, flags, message):
    with pytest.raises(SystemExit, match=message):
        sweep(options, flags)
    assert not list(Path().iterdir())


def test_a_sweep_goes_past_a_failure_then_resumes_skips_and_explains(capsys):
    options = Options("headline", ("breakout",), (1, 2), workers=2)
    broken, halfway, *others = planned("headline", *TOY, games=["breakout"], seeds=[1, 2])
    broken.path.mkdir(parents=True)
    (broken.path / "config.json").write_text("{}")
    train(minatar, **vars(halfway.args) | {"total_timesteps": 40, "run_dir": str(halfway.path)})
    with pytest.raises(SystemExit, match="1 of 4 runs failed"):
        sweep(options, TOY)
    assert f"{broken.path}/log.txt\n    {broken.path} holds no run" in capsys.readouterr().err
    assert "from step 40 to 80" in (halfway.path / "log.txt").read_text()
    assert_identical(weights(halfway.path), weights(train(minatar, **vars(halfway.args) | {"run_dir": "alone"})))
    assert not list(Path("runs").rglob("checkpoint.pt"))

    (broken.path / "config.json").unlink()
    before = [contents(run.path) for run in others]
    sweep(Options("headline", ("breakout",), (1, 2), keep_checkpoints=True), TOY)
    assert [contents(run.path) for run in others] == before

    with pytest.raises(SystemExit, match="3 of 4 runs failed"):
        sweep(options, [*TOY, "--total-timesteps", "120"])
    assert capsys.readouterr().err.count("checkpoint.pt was deleted") == 3
    assert [len(rows(run.path)) for run in (broken, halfway)] == [3, 2]


def test_workers_are_bounded_a_killed_one_stops_no_other_and_ctrl_c_leaves_none():
    def started():
        return list(Path("runs").rglob("config.json"))

    def training():
        return [child for server in sweeper.children() for child in server.children()]

    def wait_for(count):
        while len(started()) < count:
            assert process.poll() is None, process.communicate()
            time.sleep(0.1)

    arguments = "-m", "tools.sweep", "headline", "--workers", "2"
    process = start(*arguments, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler))
    sweeper = psutil.Process(process.pid)
    try:
        wait_for(2)
        training()[0].kill()
        wait_for(3)
        family = sweeper.children(recursive=True)
        assert len(training()) == 2
    finally:
        process.send_signal(signal.SIGINT)
    out, err = process.communicate(timeout=60)
    assert process.returncode == 130 and "Traceback" not in err and out.count("FAILED") == 1 and len(started()) == 3
    assert all(left.status() == psutil.STATUS_ZOMBIE for left in psutil.wait_procs(family, timeout=5)[1])


def test_slurm_gets_arrays_within_the_limit_and_jobs_that_can_be_queued_again(monkeypatch):
    arrays = []

    class Finished:
        def done(self):
            return True

        result = done

        def exception(self):
            return None

    def submit_array(executor, jobs):
        arrays.append((executor._make_submission_file_text("true", "0"), jobs))
        return [Finished() for _ in jobs]

    monkeypatch.setattr("shutil.which", lambda name: name)
    monkeypatch.setattr(workers.time, "sleep", lambda seconds: None)
    monkeypatch.setattr(workers.submitit.SlurmExecutor, "submit_array", submit_array)
    sweep(Options("rank", on_slurm=True, slurm=workers.Slurm("long", minutes=90, gpus=1, cpus=4, array_size=16)), [])
    assert [len(jobs) for _, jobs in arrays] == [16, 16, 8]
    batch_file, [job, *_] = arrays[0]
    for flag in ("partition=long", "time=90", "gpus-per-node=1", "cpus-per-task=4", "mem=12G"):
        assert f"#SBATCH --{flag}\n" in batch_file
    assert "--threads 4 --device cuda" in job.run.command() and job.checkpoint().function is job
