"""Make each planned run in a process of its own, on this machine or on Slurm."""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Generator
from dataclasses import dataclass
from itertools import batched
from pathlib import Path

import submitit

type Outcomes = Generator[tuple[Path, bool]]  # each run's folder as it ends, and whether it went well
LOG = "log.txt"
KEEP = "keep-checkpoint"  # marks a folder where someone began a longer run; the script forgets that length


@dataclass
class Job(submitit.helpers.Checkpointable):  # so Slurm queues it again after a time-out, and the script resumes
    arguments: list[str]  # what follows `python`
    path: Path
    steps: int
    keep_checkpoint: bool
    any_gpu: bool = False

    def progress(self) -> tuple[int, int]:
        """The step that the folder has reached, and the one that its last start aimed at."""
        try:
            config = json.loads((self.path / "config.json").read_bytes())
            return config["step"], config["settings"]["total_timesteps"]
        except OSError, ValueError, KeyError, TypeError:
            return 0, 0  # not started, or damaged, which the script will explain

    def start(self, *flags: str, prepare: Callable[[], None] | None = None) -> subprocess.Popen:
        self.path.mkdir(parents=True, exist_ok=True)
        reached, aim = self.progress()
        if aim > self.steps:
            (self.path / KEEP).touch()
        self.keep_checkpoint |= reached >= self.steps  # someone else has finished it meanwhile
        with (self.path / LOG).open("ab") as log:
            command = [sys.executable, *self.arguments, *flags]
            environment = os.environ | {"PYTHONIOENCODING": "utf-8"}
            return subprocess.Popen(command, stdout=log, stderr=log, env=environment, preexec_fn=prepare)

    def finish(self, status: int) -> bool:
        reached, aim = self.progress()
        if status != 0 or reached < self.steps:
            return False
        if not self.keep_checkpoint and aim == self.steps and not (self.path / KEEP).exists():
            (self.path / "checkpoint.pt").unlink(missing_ok=True)
        return True

    def __call__(self) -> bool:
        """On Slurm. Its warnings are for submitit, which queues the job again and then ends this process."""

        def ignore_warnings() -> None:
            signal.signal(signal.SIGUSR2, signal.SIG_IGN)
            signal.signal(signal.SIGTERM, signal.SIG_IGN)

        process = self.start(prepare=ignore_warnings)
        try:
            return self.finish(process.wait())
        finally:
            process.kill()


def run_here(jobs: list[Job], workers: int, gpus: int) -> Outcomes:
    """A process for each job, so that one that crashes or is killed takes no other with it."""
    waiting = jobs[::-1]
    running: dict[int, tuple[Job, subprocess.Popen]] = {}
    try:
        while waiting or running:
            for worker in range(workers):
                if worker in running and running[worker][1].poll() is not None:
                    job, process = running.pop(worker)
                    yield job.path, job.finish(process.returncode)
                if waiting and worker not in running:
                    job = waiting.pop()
                    flags = ["--device", f"cuda:{worker % gpus}"] if job.any_gpu else []
                    running[worker] = (job, job.start(*flags))
            time.sleep(0.1)
    finally:
        for _, process in running.values():
            process.kill()
            process.wait()


@dataclass
class Slurm:
    partition: str | None = None  # None is the cluster's default
    account: str | None = None  # None is your default
    minutes: int = 720  # time limit of a job; one that runs out is queued again and resumes
    gpus: int = 0  # for each run; with any, runs get --device cuda
    cpus: int = 1  # for each run; also its --threads
    memory_gb: int | None = None  # for each run; None is 2 for MinAtar and 12 for Atari
    array_size: int = 1000  # runs in a job array; must be below the cluster's MaxArraySize
    options: tuple[str, ...] = ()  # further options of sbatch without their dashes, like qos=long gres=gpu:1 exclusive


def run_on_slurm(jobs: list[Job], workers: int, slurm: Slurm, logs: Path) -> Outcomes:
    """One job array after another, which keeps the queue within the cluster's limits."""
    executor = submitit.SlurmExecutor(logs, max_num_timeout=100)
    options = [option.partition("=") for option in slurm.options]
    executor.update_parameters(
        job_name="spectral-dqn",
        partition=slurm.partition,
        account=slurm.account,
        time=slurm.minutes,
        signal_delay_s=min(90, 15 * slurm.minutes),
        gpus_per_node=slurm.gpus or None,
        cpus_per_task=slurm.cpus,
        mem=f"{slurm.memory_gb}G",
        array_parallelism=workers,
        additional_parameters={name: value or True for name, _, value in options},
    )
    for array in batched(jobs, slurm.array_size, strict=False):
        queued = dict(zip(executor.submit_array(array), array, strict=True))
        try:
            while queued:
                time.sleep(2)
                for handle in [handle for handle in queued if handle.done()]:
                    yield queued.pop(handle).path, handle.exception() is None and handle.result()
        finally:
            if queued:
                subprocess.run(["scancel", *(handle.job_id for handle in queued)], check=False)
