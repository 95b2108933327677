"""Run one of the paper's experiments. Flags that are not listed here go to every run's script.

    python -m tools.sweep headline --games breakout --seeds 1 2 --total-timesteps 250000

The same command again skips the finished runs and resumes the others.
"""

import json
import shutil
import signal
import sys
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated

import psutil
import torch
import tyro
from submitit.core.utils import FailedJobError
from tqdm import tqdm

from tools.experiments import EXPERIMENTS
from tools.plan import PlannedRun, plan
from tools.scripts import is_atari, load
from tools.workers import LOG, Job, Outcomes, Slurm, run_here, run_on_slurm


@dataclass
class Options:
    name: Annotated[tyro.conf.Positional[str], tyro.conf.arg(metavar="NAME", help=", ".join(EXPERIMENTS))]
    games: tuple[str, ...] = ()  # in place of the experiment's
    seeds: tuple[int, ...] = ()  # in place of the experiment's
    root: Path = Path("runs")  # experiments with one root share the runs that they have in common
    dry_run: bool = False  # only print the commands of the runs that are left
    workers: int | None = None  # runs at a time; None is one a core for MinAtar, 1 for Atari, and 256 on Slurm
    keep_checkpoints: bool = False  # keep finished runs' checkpoints, so that they can be extended
    on_slurm: bool = False  # submit the runs to Slurm
    slurm: Slurm = field(default_factory=Slurm)


def is_finished(run: PlannedRun) -> bool:
    try:
        return json.loads((run.path / "config.json").read_text())["step"] >= run.args.total_timesteps
    except (OSError, ValueError, KeyError):
        return False  # not started, or damaged, which the script will explain


def start(options: Options, runs: list[PlannedRun]) -> Outcomes:
    """Share the machine out among the runs. The user's own --threads and --device come first."""
    atari, slurm = is_atari(runs[0].script), options.slurm
    jobs = [Job(run, options.keep_checkpoints) for run in runs]
    if options.on_slurm:
        if not shutil.which("sbatch"):
            sys.exit("--on-slurm needs Slurm, and this machine has no sbatch.")
        for run in runs:
            run.settings = {"threads": slurm.cpus, "device": "cuda" if slurm.gpus else "cpu"} | run.settings
        slurm = replace(slurm, memory_gb=slurm.memory_gb or (12 if atari else 2))
        return run_on_slurm(jobs, options.workers or 256, slurm, options.root / "slurm")

    args, cores = runs[0].args, torch.get_num_threads()
    load(runs[0].script).check(args)
    workers = min(len(runs), options.workers or (1 if atari else max(1, cores // args.threads)))
    if atari and workers * args.buffer_size * 84 * 84 > psutil.virtual_memory().available:
        sys.exit(f"--workers {workers} is too many: that many replays do not fit in the free memory.")
    for run in runs:
        run.settings = {"threads": max(1, min(run.args.threads, cores // workers))} | run.settings
    return run_here(jobs, workers)


def sweep(options: Options, flags: list[str]) -> None:
    for name in ("minutes", "cpus", "array_size"):
        if getattr(options.slurm, name) < 1:
            sys.exit(f"--slurm.{name.replace('_', '-')} must be at least 1.")
    if options.workers is not None and options.workers < 1:
        sys.exit("--workers must be at least 1.")
    if options.slurm != Slurm() and not options.on_slurm:
        sys.exit("The --slurm.* flags need --on-slurm.")
    planned = plan(options.name, options.games, options.seeds, flags, options.root.expanduser())
    runs = [run for run in planned if not is_finished(run)]
    print(f"{options.name}: {len(planned):,} runs, {len(planned) - len(runs):,} already finished", file=sys.stderr)
    if options.dry_run or not runs:
        sys.stdout.writelines(run.command() + "\n" for run in runs)
        return

    failed = []
    with closing(start(options, runs)) as outcomes:
        for count, (run, ok) in enumerate(tqdm(outcomes, total=len(runs), unit="run", disable=None), start=1):
            with tqdm.external_write_mode():
                print(f"{count}/{len(runs)} {'finished' if ok else 'FAILED'} {run.path}", flush=True)
            if not ok:
                failed.append(run.path / LOG)
    for log in failed:
        last_lines = log.read_text(errors="replace").splitlines()[-1:] if log.exists() else ["It never started."]
        print(log, *last_lines, sep="\n    ", file=sys.stderr)
    if failed:
        sys.exit(f"{len(failed)} of {len(runs)} runs failed. Their logs are listed above.")


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        sweep(*tyro.cli(Options, description=__doc__, return_unknown_args=True))
    except FailedJobError as error:
        sys.exit(f"Slurm refused the jobs: {error}")
    except BrokenPipeError:  # as in `--dry-run | head`
        sys.stderr.close()
    except KeyboardInterrupt:
        print("Stopped, with every worker. The same command resumes.", file=sys.stderr)
        sys.exit(130)
