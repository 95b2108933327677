"""Our speed beside Stable-Baselines3's, as one Markdown table. Needs an idle machine.

    python -m tools.benchmark --only minatar training

The contestants are processes on the same cores. They take turns, a lap each, so that noise hits all alike.
"""

import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import tyro

from tools.benchmark import ours, peer
from tools.benchmark.cases import CASES, Case
from tools.benchmark.race import new_folder, race
from tools.benchmark.report import time_report
from tools.scripts import SCRIPTS, as_flags, load

COLUMNS = ["case", "task", "ours", "rival", "ratio", "range", "memory"]


@dataclass
class Options:
    only: tuple[str, ...] = ()  # only the rows whose case and task contain all of these words
    laps: int = 5  # timed turns of each contestant, after one to warm up
    device: str = "cpu"  # of both contestants: cpu, cuda or cuda:N


def seconds_to_first_step(case: Case, folder: Path) -> list[float]:
    """Ours, then the peer's: the whole of a new process that takes one step."""
    args = vars(case.args())
    flags = as_flags(args | {"total_timesteps": 1, "run_dir": new_folder(folder)})
    model = f"peer.make_model({case.script!r}, types.SimpleNamespace(**{args}))"
    code = f"import types; from tools.benchmark import peer; {model}.learn(1)"
    seconds = []
    for command in (["-m", case.script, *flags], ["-c", code]):
        start = time.perf_counter()
        subprocess.run([sys.executable, *command], check=True, capture_output=True)
        seconds.append(time.perf_counter() - start)
    return seconds


def ratio_cells(ratios: np.ndarray) -> list[str]:
    return [f"**{np.median(ratios):.2f}**", f"{ratios.min():.2f}-{ratios.max():.2f}"]


def measure(case: Case, laps: int, folder: Path) -> list[str]:
    """The cells of a row, after its case and task."""
    if case.task == "report":
        seconds, memory = time_report(folder, **case.settings)
        return [f"{seconds:.1f} s", "", "", "", f"{memory:,.0f} MB"]
    if case.task == "first step":
        times = np.array([seconds_to_first_step(case, folder) for _ in range(laps)])
        return [*(f"{median:.1f} s" for median in np.median(times, 0)), *ratio_cells(times[:, 1] / times[:, 0]), ""]
    own, rival = (ours.evaluation, peer.evaluation) if case.task == "evaluation" else (ours.training, peer.training)
    own_dqn = case.own_dqn()
    rates, memories = race([(own, case), (own, own_dqn) if own_dqn else (rival, case)], laps, folder).T
    ours_rate, rival_rate = (f"{rate:,.0f}" for rate in np.median(rates, axis=1))
    cells = [ours_rate, f"{rival_rate} (our DQN)" if own_dqn else rival_rate]
    return [*cells, *ratio_cells(rates[0] / rates[1]), f"{memories[0].max():,.0f} MB"]


def benchmark(options: Options) -> None:
    cases = [case for case in CASES if all(word.lower() in f"{case.name} {case.task}".lower() for word in options.only)]
    if not cases:
        sys.exit(f"--only matches no row. The rows: {'; '.join(f'{case.name} {case.task}' for case in CASES)}")
    if options.laps < 1:
        sys.exit("--laps must be at least 1.")
    load(SCRIPTS[0]).check(load(SCRIPTS[0]).Args(device=options.device.lower()))
    print("|", " | ".join(COLUMNS), "|\n" + "|---" * len(COLUMNS) + "|", flush=True)
    for case in cases:
        with tempfile.TemporaryDirectory() as folder:
            cells = measure(replace(case, device=options.device.lower()), options.laps, Path(folder))
        print("|", " | ".join([case.name, case.task, *cells]), "|", flush=True)


if __name__ == "__main__":
    benchmark(tyro.cli(Options, description=__doc__))
