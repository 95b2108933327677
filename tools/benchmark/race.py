"""Contestants in processes of their own, taking turns."""

import io
import multiprocessing
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from tqdm import tqdm

from tools.benchmark import ours, peer
from tools.benchmark.cases import Case, Lap
from tools.scripts import SCRIPTS

type Contestant = tuple[Callable[[Case, Lap, Path], None], Case]


def compete(contestant: Contestant, pipe: Connection, folder: Path) -> None:
    """In its own process: after each lap, send the steps per second and the memory in MB, then wait."""
    function, case = contestant
    process = psutil.Process()
    if sys.platform != "darwin" and case.device == "cpu":  # emulators count as threads too; macOS cannot pin
        process.cpu_affinity(process.cpu_affinity()[: case.args().threads])
    tqdm.set_lock(threading.RLock())  # its own lock would be left behind when this process is killed
    sys.stdout = io.StringIO()  # the scripts print their progress
    start = time.perf_counter()

    def lap(steps: int) -> None:
        nonlocal start
        if case.device != "cpu":
            torch.accelerator.synchronize(case.device)
        pipe.send((steps / (time.perf_counter() - start), process.memory_info().rss / 1e6))
        pipe.recv()
        start = time.perf_counter()

    function(case, lap, folder)


def race(contestants: list[Contestant], laps: int, folder: Path) -> np.ndarray:
    """Returns (laps, contestants, 2): steps per second, and memory."""
    context: Any = multiprocessing.get_context("forkserver" if sys.platform == "linux" else "spawn")
    multiprocessing.set_forkserver_preload([ours.__name__, peer.__name__, "torch._dynamo", *SCRIPTS])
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
