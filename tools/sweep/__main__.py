"""Run one of the paper's experiments. Flags that are not listed here go to every run's script.

    python -m tools.sweep headline --games breakout --seeds 1 2 --total-timesteps 200000

The same command again skips the finished runs and resumes the others. A larger --total-timesteps extends them.
"""

import re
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
from tools.scripts import is_atari
from tools.sweep.folders import disk_needed, step_reached
from tools.sweep.plan import PlannedRun, Selection, plan
from tools.sweep.workers import LOG, Job, Outcomes, Slurm, run_here, run_on_slurm


@dataclass
class Options(Selection):
    name: Annotated[tyro.conf.Positional[str], tyro.conf.arg(metavar="NAME", help=", ".join(EXPERIMENTS))]
    root: Path = Path("runs")  # experiments with one root share the runs that they have in common
    dry_run: bool = False  # only print the commands of the runs that are left
    workers: int | None = None  # runs at a time; None is one a core for MinAtar, one a GPU for Atari, 256 on Slurm
    keep_checkpoints: bool = True  # without its checkpoint, a finished run takes little disk but cannot be extended
    force_resume: bool = False  # go on with runs that another version of the script began
    on_slurm: bool = False  # submit the runs to Slurm
    slurm: Slurm = field(default_factory=Slurm)


def check(options: Options) -> None:
    for name in ("minutes", "cpus", "array_size"):
        if getattr(options.slurm, name) < 1:
            sys.exit(f"--slurm.{name.replace('_', '-')} must be at least 1.")
    for option in options.slurm.options:
        if not re.fullmatch(r"[a-z][a-z-]+(=.+)?", option):
            sys.exit(f"--slurm.options takes sbatch's long options without dashes, like qos=long, not {option!r}.")
    if options.workers is not None and options.workers < 1:
        sys.exit("--workers must be at least 1.")
    if options.slurm != Slurm() and not options.on_slurm:
        sys.exit("The --slurm.* flags need --on-slurm.")
    if options.on_slurm and not options.dry_run and not shutil.which("sbatch"):
        sys.exit("--on-slurm needs Slurm, and this machine has no sbatch.")


def count_workers(options: Options, runs: list[PlannedRun]) -> int:
    if options.on_slurm:
        return min(len(runs), options.workers or 256)
    if not is_atari(runs[0].script.ORIGIN):
        return min(len(runs), options.workers or max(1, torch.get_num_threads() // runs[0].args.threads))
    fit = psutil.virtual_memory().available // (max(run.args.buffer_size for run in runs) * 84 * 84 or 1)
    workers = min(len(runs), options.workers or max(1, min(fit, torch.cuda.device_count())))
    if workers > max(1, fit) and not options.dry_run:
        sys.exit(f"--workers {workers} is too many: that many replays do not fit in the free memory.")
    return workers


def start(options: Options, runs: list[PlannedRun], workers: int) -> Outcomes:
    """Share the machine out among the runs. The user's own --threads and --device come first."""
    slurm = options.slurm
    on_gpu = slurm.gpus or any(re.match("gpus|gres=.*gpu", option) for option in slurm.options)
    jobs = []
    for run in runs:
        if options.on_slurm:
            run.settings = {"threads": slurm.cpus, "device": "cuda" if on_gpu else "cpu"} | run.settings
        else:
            run.script.check(run.args)
            run.settings = {"threads": max(1, min(run.args.threads, torch.get_num_threads() // workers))} | run.settings
        any_gpu = run.args.device == "cuda"
        jobs.append(Job(run.arguments(), run.path, run.args.total_timesteps, options.keep_checkpoints, any_gpu))
    if not options.on_slurm:
        return run_here(jobs, workers, torch.cuda.device_count())
    slurm = replace(slurm, memory_gb=slurm.memory_gb or (12 if is_atari(runs[0].script.ORIGIN) else 2))
    return run_on_slurm(jobs, workers, slurm, options.root.expanduser() / "slurm")


def say(text: str) -> None:
    try:
        tqdm.write(text)
    except OSError:  # as in `| head`
        sys.stdout = None
        sys.exit("Stopped, because the output was closed. The same command resumes.")


def sweep(options: Options, flags: list[str]) -> None:
    check(options)
    root = options.root.expanduser()
    planned = plan(options.name, options, [*flags, "--force-resume"] if options.force_resume else flags, root)
    runs = [run for run in planned if step_reached(run) < run.args.total_timesteps]
    print(f"{options.name}: {len(planned):,} runs, {len(planned) - len(runs):,} already finished", file=sys.stderr)
    if not runs:
        return
    workers = count_workers(options, runs)
    needed = disk_needed(runs, workers, options.keep_checkpoints)
    free = shutil.disk_usage(next(folder for folder in [root, *root.absolute().parents] if folder.exists())).free
    print(f"They need about {needed / 1e9:,.2f} GB of disk, and {free / 1e9:,.2f} GB are free.", file=sys.stderr)
    if options.dry_run:
        say("\n".join(run.command() for run in runs))
        return
    if needed > free:
        sys.exit("That does not fit. Choose another --root, fewer --games or --seeds, or --no-keep-checkpoints.")

    failed = []
    with closing(start(options, runs, workers)) as outcomes:
        for count, (path, ok) in enumerate(tqdm(outcomes, total=len(runs), unit="run", disable=None), start=1):
            say(f"{count}/{len(runs)} {'finished' if ok else 'FAILED'} {path}")
            if not ok:
                failed.append(path / LOG)
    for log in failed:
        last_lines = log.read_text("utf-8", "replace").splitlines()[-1:] if log.exists() else ["It never started."]
        print(log, *last_lines, sep="\n    ", file=sys.stderr)
    if failed:
        sys.exit(f"{len(failed)} of {len(runs)} runs failed. Their logs are listed above.")


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="replace", line_buffering=True)  # type: ignore[union-attr]
    for stop in signal.Signals:
        if stop.name in ("SIGTERM", "SIGHUP", "SIGBREAK") and signal.getsignal(stop) != signal.SIG_IGN:  # not nohup
            signal.signal(stop, signal.default_int_handler)
    try:
        sweep(*tyro.cli(Options, description=__doc__, return_unknown_args=True))
    except FailedJobError as error:
        sys.exit(f"Slurm refused the jobs: {error}")
    except OSError as error:
        sys.exit(f"Could not write to the runs' folder (--root): {error}")
    except KeyboardInterrupt:
        print("Stopped, with every worker. The same command resumes.", file=sys.stderr)
        sys.exit(130)
