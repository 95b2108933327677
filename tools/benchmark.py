"""Our speed on the CPU beside Stable-Baselines3's, as one Markdown table. Needs Linux and an idle machine.

    python -m tools.benchmark --only minatar training

The contestants are processes on the same cores. They take turns, a lap each, so that noise hits all alike.
"""

import io
import multiprocessing
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
import psutil
import tyro
from tqdm import tqdm

from tools.scripts import SCRIPTS, as_flags
from tools.speed import ours, peer
from tools.speed.cases import CASES, OWN_DQN, Case, Lap

Contestant = tuple[Callable[[Case, Lap, Path], None], Case]
COLUMNS = ["case", "task", "ours", "rival", "ratio", "range", "limit", "memory"]


@dataclass
class Options:
    only: tuple[str, ...] = ()  # only the rows whose case and task contain all of these words
    laps: int = 5  # timed turns of each contestant, after one to warm up


def compete(contestant: Contestant, pipe: Connection, folder: Path) -> None:
    """In its own process: after each lap, send the steps per second and the memory in MB, then wait."""
    function, case = contestant
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: case.args().threads])  # emulators count too
    tqdm.set_lock(threading.RLock())  # its own lock would be left behind when this process is killed
    sys.stdout = io.StringIO()  # the scripts print their progress
    start = time.perf_counter()

    def lap(steps: int) -> None:
        nonlocal start
        pipe.send((steps / (time.perf_counter() - start), psutil.Process().memory_info().rss / 1e6))
        pipe.recv()
        start = time.perf_counter()

    function(case, lap, folder)


def race(contestants: list[Contestant], laps: int, folder: Path) -> np.ndarray:
    """Returns (laps, contestants, 2): steps per second, and memory."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([ours.__name__, peer.__name__, "torch._dynamo", *SCRIPTS])
    processes, pipes = [], []
    try:
        for contestant in contestants:
            pipe, far_end = context.Pipe()
            processes.append(context.Process(target=compete, args=(contestant, far_end, new_folder(folder))))
            processes[-1].start()
            far_end.close()
            pipe.recv()  # the lap that warms up
            pipes.append(pipe)
        results = []
        for pipe in pipes * laps:
            pipe.send("go")
            results.append(pipe.recv())
        return np.reshape(results, (laps, len(pipes), 2))
    finally:
        for process in processes:
            process.kill()
            process.join()


def new_folder(folder: Path) -> Path:
    return Path(tempfile.mkdtemp(dir=folder))


def seconds_to_first_step(case: Case, folder: Path) -> list[float]:
    """Ours, then the peer's: the whole of a new process that takes one step."""
    args = vars(case.args())
    flags = as_flags(args | {"total_timesteps": 1, "run_dir": new_folder(folder)})
    code = (
        f"import types, tools.speed.peer as p; p.make_model({case.script!r}, types.SimpleNamespace(**{args})).learn(1)"
    )
    seconds = []
    for command in (["-m", case.script, *flags], ["-c", code]):
        start = time.perf_counter()
        subprocess.run([sys.executable, *command], check=True, capture_output=True)
        seconds.append(time.perf_counter() - start)
    return seconds


def ratio_cells(ratios: np.ndarray) -> list[str]:
    return [f"**{np.median(ratios):.2f}**", f"{ratios.min():.2f}-{ratios.max():.2f}"]


def measure(case: Case, laps: int, folder: Path) -> Iterator[list[str]]:
    if case.task == "first step":
        seconds = np.array([seconds_to_first_step(case, folder) for _ in range(laps)])
        cells = [f"{median:.1f} s" for median in np.median(seconds, axis=0)]
        yield [case.name, case.task, *cells, *ratio_cells(seconds[:, 1] / seconds[:, 0]), "", ""]
        return
    own, rival = (ours.evaluation, peer.evaluation) if case.task == "evaluation" else (ours.training, peer.training)
    contestants: list[Contestant] = [(own, case), (rival, case)]
    if case.script in OWN_DQN:
        contestants[1] = (own, replace(case, script=OWN_DQN[case.script], settings={}))
    if case.task == "training" and not case.long:
        contestants.append((ours.limit, case))
    results = race(contestants, laps * (10 if case.long else 1), folder)
    parts = {", first tenth": results[:laps], ", last tenth": results[-laps:]} if case.long else {"": results}
    for suffix, part in parts.items():
        ours_rate, rival_rate, *limit = (f"{rate:,.0f}" for rate in np.median(part[:, :, 0], axis=0))
        rival_rate += " (our DQN)" * (case.script in OWN_DQN)
        ratios, memory = ratio_cells(part[:, 0, 0] / part[:, 1, 0]), f"{part[:, 0, 1].max():,.0f} MB"
        yield [case.name + suffix, case.task, ours_rate, rival_rate, *ratios, "".join(limit), memory]


def benchmark(options: Options) -> None:
    cases = [case for case in CASES if all(word.lower() in f"{case.name} {case.task}".lower() for word in options.only)]
    if not cases:
        sys.exit(f"--only matches no row. The rows: {'; '.join(f'{case.name} {case.task}' for case in CASES)}")
    if options.laps < 1:
        sys.exit("--laps must be at least 1.")
    print("|", " | ".join(COLUMNS), "|\n" + "|---" * len(COLUMNS) + "|", flush=True)
    for case in cases:
        with tempfile.TemporaryDirectory() as folder:
            for row in measure(case, options.laps, Path(folder)):
                print("|", " | ".join(row), "|", flush=True)


if __name__ == "__main__":
    benchmark(tyro.cli(Options, description=__doc__))
