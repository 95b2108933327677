"""Tables and figures from the run folders under FOLDER.

    python -m tools.report runs
    python -m tools.report runs --experiment headline --games breakout --seeds 1 2 --total-timesteps 250000

With --experiment, give the games, seeds and script flags that the sweep was given.
"""

import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

import tyro

from tools.agents import Agent, find_agents, gaps, shared_settings
from tools.figures import pictures
from tools.plan import plan
from tools.runs import Collection, collect
from tools.tables import as_markdown, run_scores, tables

MOST_ROWS = 200  # of a table in report.md; its CSV file has all


@dataclass
class Options:
    folder: tyro.conf.Positional[Path]  # searched at any depth
    out: Path | None = None  # where the report goes; None is report/, or report/EXPERIMENT
    experiment: str | None = None  # take only this experiment's runs, and name those that are missing
    games: tuple[str, ...] = ()  # with --experiment, in place of its games
    seeds: tuple[int, ...] = ()  # with --experiment, in place of its seeds
    steps: int | None = None  # cut every run here, so that unfinished runs which have got this far count
    setups: int = 4  # how many setups get figures by game


def gather(options: Options, flags: list[str]) -> Collection:
    folder = options.folder.expanduser()
    if not folder.is_dir():
        sys.exit(f"{folder} is not a folder.")
    if options.setups < 0 or (options.steps is not None and options.steps < 1):
        sys.exit("--setups must be at least 0, and --steps at least 1.")
    if options.experiment:
        return collect(folder, plan(options.experiment, options.games, options.seeds, flags, folder), options.steps)
    if flags or options.games or options.seeds:
        sys.exit(f"{flags[0] if flags else '--games or --seeds'} is understood only with --experiment.")
    return collect(folder, steps=options.steps)


def write_report(agents: list[Agent], left_out: dict[str, list[str]], out: Path, setups: int) -> None:
    out.mkdir(parents=True, exist_ok=True)
    every_run = run_scores(agents)
    every_run.to_csv(out / "runs.csv", index=False, encoding="utf-8-sig")
    summary = f"{len(every_run):,} runs of {len(agents):,} agents, listed in [runs.csv](runs.csv)."
    summary += "".join(
        f" {reason.capitalize()}: {len(lines):,}, named at the end." for reason, lines in left_out.items()
    )
    page = ["# Report", summary, *shared_settings(agents)]
    for table in tables(agents):
        if len(table.frame):
            table.frame.to_csv(out / f"{table.name}.csv", index=False, encoding="utf-8-sig")
            link = f"All {len(table.frame):,} rows: [{table.name}.csv]({table.name}.csv)."
            page += [f"## {table.title}", table.caption, as_markdown(table.frame.head(MOST_ROWS)), link]
    page += ["## Figures", "Bands are 95% stratified bootstrap intervals of the mean. One seed gets none."]
    for picture in pictures(agents, setups):
        picture.figure.savefig(out / f"{picture.name}.png", dpi=100)
        page += [f"![{picture.name}]({picture.name}.png)", picture.caption]
    for reason, lines in left_out.items():
        page += [f"## Not in this report: {reason}", textwrap.indent("\n".join(lines), "    ")]
    (out / "report.md").write_text("\n\n".join(page) + "\n", encoding="utf-8")


def report(options: Options, flags: list[str]) -> None:
    collection = gather(options, flags)
    agents = find_agents(collection.runs)
    if not options.experiment:
        for line in gaps(agents):
            collection.leave_out("missing", line)
    for reason, lines in collection.left_out.items():
        print(f"{len(lines):,} {reason}:", *lines[:5], *["..."] * (len(lines) > 5), sep="\n    ", file=sys.stderr)
    if not agents:
        hint = " --steps N reports unfinished runs up to step N." * ("unfinished" in collection.left_out)
        sys.exit(f"{options.folder} holds no finished run to report.{hint}")
    out = (options.out or Path("report", options.experiment or "")).expanduser()
    write_report(agents, collection.left_out, out, options.setups)
    print(out / "report.md")


if __name__ == "__main__":
    try:
        report(*tyro.cli(Options, description=__doc__, return_unknown_args=True))
    except OSError as error:
        sys.exit(f"Could not write the report: {error}")
