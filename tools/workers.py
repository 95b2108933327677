"""Run planned runs in processes of their own, on this machine or on Slurm."""

import multiprocessing
import multiprocessing.connection
import os
import runpy
import subprocess
import sys
import threading
import time
from collections.abc import Generator
from dataclasses import dataclass
from pathlib import Path

import submitit
from tqdm import tqdm

from tools.plan import PlannedRun

Outcomes = Generator[tuple[PlannedRun, bool], None, None]  # each run as it ends, and whether it went well
LOG = "log.txt"


@dataclass
class Job(submitit.helpers.Checkpointable):  # so Slurm queues it again after a time-out, and the script resumes
    run: PlannedRun
    keep_checkpoint: bool

    def __call__(self) -> bool:
        """Become the run's command, with its output going to the log in its folder."""
        self.run.path.mkdir(parents=True, exist_ok=True)
        with (self.run.path / LOG).open("a") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
        sys.argv = [self.run.script, *self.run.flags()]
        try:
            runpy.run_module(self.run.script, run_name="__main__")
        except SystemExit as stop:
            if not isinstance(stop.code, str):  # Ctrl-C, or submitit leaving for the queue
                raise
            print(stop.code, flush=True)
            return False
        if not self.keep_checkpoint:
            (self.run.path / "checkpoint.pt").unlink(missing_ok=True)
        return True


def exit_with_outcome(job: Job) -> None:
    tqdm.set_lock(threading.RLock())  # its own lock would be left behind if this process is killed
    sys.exit(0 if job() else 1)


def run_here(jobs: list[Job], workers: int) -> Outcomes:
    """A process for each job, so that one that crashes or is killed takes no other with it."""
    context = multiprocessing.get_context("forkserver")  # imports, which take seconds, are done once
    context.set_forkserver_preload([__name__, "torch._dynamo", *{job.run.script for job in jobs}])
    waiting = jobs[::-1]
    running: dict[multiprocessing.process.BaseProcess, PlannedRun] = {}
    try:
        while waiting or running:
            while waiting and len(running) < workers:
                job = waiting.pop()
                process = context.Process(target=exit_with_outcome, args=(job,), daemon=True)
                process.start()
                running[process] = job.run
            multiprocessing.connection.wait([process.sentinel for process in running])
            for ended in [process for process in running if process.exitcode is not None]:
                yield running.pop(ended), ended.exitcode == 0
    finally:
        for worker in running:
            worker.kill()
            worker.join()


@dataclass
class Slurm:
    partition: str | None = None  # None is the cluster's default
    account: str | None = None  # None is your default
    minutes: int = 720  # time limit of a job; one that runs out is queued again and resumes
    gpus: int = 0  # for each run; with any, runs get --device cuda
    cpus: int = 1  # for each run; also its --threads
    memory_gb: int | None = None  # for each run; None is 2 for MinAtar and 12 for Atari
    array_size: int = 1000  # runs in a job array; must be below the cluster's MaxArraySize


def run_on_slurm(jobs: list[Job], workers: int, slurm: Slurm, logs: Path) -> Outcomes:
    """One job array after another, which keeps the queue within the cluster's limits."""
    executor = submitit.SlurmExecutor(logs, max_num_timeout=100)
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
    )
    for start in range(0, len(jobs), slurm.array_size):
        array = jobs[start : start + slurm.array_size]
        queued = dict(zip(executor.submit_array(array), array, strict=True))
        try:
            while queued:
                time.sleep(2)
                for handle in [handle for handle in queued if handle.done()]:
                    yield queued.pop(handle).run, handle.exception() is None and handle.result()
        finally:
            if queued:
                subprocess.run(["scancel", *(handle.job_id for handle in queued)], check=False)
