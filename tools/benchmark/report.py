"""The time and memory of `tools.report`, on run folders that are filled with random numbers."""

import json
import sys
import time
from contextlib import suppress
from pathlib import Path
from subprocess import DEVNULL

import numpy as np
import psutil

from tools.experiments import each
from tools.report.references import MINATAR_GAMES
from tools.scripts import MINATAR, load

COLUMNS = "step,mean_return,episodes,radius_-3,radius_-2,radius_-1,effective_rank,jacobian_norm"


def time_report(root: Path, setups: int, evaluations: int) -> tuple[float, float]:
    """Seconds and peak MB, for DQN and SN on four games with ten seeds, at `setups` learning rates."""
    rng = np.random.default_rng(0)
    rates = np.geomspace(1e-5, 1e-3, setups)
    steps = 10_000 * np.arange(1, evaluations + 1)
    for i, settings in enumerate(each(learning_rate=rates, sn_layers=[(), (-2,)], game=MINATAR_GAMES, seed=range(10))):
        args = load(MINATAR).Args(total_timesteps=int(steps[-1]), **settings)
        (folder := root / str(i)).mkdir()
        config = {"script": MINATAR, "format": 1, "step": args.total_timesteps, "settings": vars(args)}
        (folder / "config.json").write_text(json.dumps(config))
        table = np.column_stack([steps, 100 * rng.random((evaluations, 7))])
        np.savetxt(folder / "results.csv", table, "%.10g", ",", header=COLUMNS, comments="")

    start, peak = time.perf_counter(), 0
    process = psutil.Popen([sys.executable, "-m", "tools.report", root, "--out", root / "report"], stdout=DEVNULL)
    while process.poll() is None:
        with suppress(psutil.NoSuchProcess):  # it has just ended
            peak = max(peak, process.memory_info().rss)
        time.sleep(0.02)
    if process.returncode:
        sys.exit("tools.report failed.")
    return time.perf_counter() - start, peak / 1e6
