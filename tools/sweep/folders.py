"""What the planned runs' folders hold already, and how much disk they will take."""

import sys
from collections import defaultdict
from dataclasses import replace

import numpy as np

from tools.scripts import NETWORK, build, is_atari
from tools.sweep.plan import PlannedRun


def step_reached(run: PlannedRun) -> int:
    """By the script's own rule. Ends the sweep at a folder that other code made."""

    def read(force_resume: bool) -> int:
        args = replace(run.args, run_dir=str(run.path), force_resume=force_resume)
        return run.script.RunFolder(args, replay=None).read_config()

    try:
        read(force_resume=True)
    except SystemExit:
        return 0  # damaged, which the script will explain while the other runs go on
    try:
        return read(run.args.force_resume)
    except SystemExit as refusal:
        sys.exit(str(refusal).replace("--run-dir", "--root"))


def disk_needed(runs: list[PlannedRun], workers: int, keep_checkpoints: bool) -> int:
    """In bytes. This builds each network once, which also refuses layers that it does not have."""
    by_network = defaultdict(list)
    for run in runs:
        by_network[run.script, *(getattr(run.args, name, None) for name in NETWORK)].append(run)
    files, checkpoints = 0, []
    for same in by_network.values():
        script = same[0].script
        layers = tuple({index for run in same for index in run.args.sn_layers})
        game, network = build(script, replace(same[0].args, sn_layers=layers))
        weights = sum(parameter.nbytes for parameter in network.parameters())
        slot_sizes = {}
        for run in same:
            if run.args.game not in slot_sizes:
                game = game if is_atari(script.ORIGIN) else script.Game(run.args, np.random.default_rng())
                slot_sizes[run.args.game] = sum(array[0].nbytes for array in script.ReplayBuffer(1, game.state).arrays)
            steps = run.args.total_timesteps
            files += weights + steps // 3  # model.pt, and TensorBoard's log
            replay = min(steps, run.args.buffer_size) * slot_sizes[run.args.game]
            checkpoints.append(replay + 4 * weights)  # two networks, and the optimiser's two moments
    in_progress = sum(sorted(checkpoints)[-workers:])  # while it saves, a run has two checkpoints
    old = sum(file.stat().st_size for run in runs for file in run.path.glob("checkpoint.pt"))
    return files + in_progress + (sum(checkpoints) - old if keep_checkpoints else in_progress)
