"""Tables and figures from the run folders under FOLDER.

    python -m tools.report runs
    python -m tools.report runs --experiment headline --games breakout --seeds 1 2 --total-timesteps 200000

With --experiment, give the games, seeds, script, grid and script flags that the sweep was given.
"""

import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import tyro

from tools.report.figures import pictures
from tools.report.labels import count, gaps, mixed_code, shared_settings, tabulate
from tools.report.runs import LeftOut, Run, collect
from tools.report.tables import as_markdown, escape, run_scores, tables, write_csv
from tools.sweep.plan import Selection, plan

MOST_ROWS = 200  # of a table in report.md; its CSV file has all


@dataclass
class Options(Selection):
    folder: tyro.conf.Positional[Path]  # searched at any depth
    out: Path | None = None  # where the report goes; None is report/, or report/EXPERIMENT
    experiment: str | None = None  # take only this experiment's runs, and name those that are missing
    steps: int | None = None  # cut every run here, so that unfinished runs which have got this far count
    setups: int = 4  # how many setups get figures by game


def gather(options: Options, flags: list[str]) -> tuple[list[Run], LeftOut]:
    folder = options.folder.expanduser()
    if not folder.is_dir():
        sys.exit(f"{folder} is not a folder.")
    if options.setups < 0 or (options.steps is not None and options.steps < 1):
        sys.exit("--setups must be at least 0, and --steps at least 1.")
    if options.experiment:  # only this imports the scripts, and with them torch
        return collect(folder, plan(options.experiment, options, flags, folder), options.steps)
    if given := flags or [f"--{name}" for name in vars(Selection()) if getattr(options, name)]:
        sys.exit(f"{given[0]} is understood only with --experiment.")
    return collect(folder, steps=options.steps)


def write_report(runs: pd.DataFrame, left_out: LeftOut, out: Path, setups: int) -> None:
    out.mkdir(parents=True, exist_ok=True)
    write_csv(run_scores(runs), out / "runs.csv")
    summary = [f"{count([len(runs)], 'run')}, listed in [runs.csv](runs.csv)."]
    summary += [f"{reason.capitalize()}: {len(lines):,}, named at the end." for reason, lines in left_out.items()]
    page = ["# Report", " ".join(summary), *map(escape, mixed_code(runs))]
    for table in tables(runs):
        if len(table.frame):
            write_csv(table.frame, out / f"{table.name}.csv")
            link = f"All {len(table.frame):,} rows: [{table.name}.csv]({table.name}.csv)."
            page += [f"## {table.title}", table.caption, as_markdown(table.frame.head(MOST_ROWS)), link]
    page += ["## Figures", "Bands and bars are 95% stratified bootstrap intervals of the mean. One seed gets none."]
    for picture in pictures(runs, setups):
        picture.figure.savefig(out / f"{picture.name}.png", dpi=100)
        page += [f"![{picture.name}]({picture.name}.png)", escape(picture.caption)]
    page += ["## Settings", *map(escape, shared_settings(runs))]
    for reason, lines in left_out.items():
        page += [f"## Not in this report: {reason}", textwrap.indent("\n".join(lines), "    ")]
    (out / "report.md").write_text("\n\n".join(page) + "\n", encoding="utf-8", errors="replace")


def report(options: Options, flags: list[str]) -> None:
    found, left_out = gather(options, flags)
    if found:
        runs = tabulate(found)
        if not options.experiment and (missing := gaps(runs)):
            left_out["missing"] = missing
    for reason, lines in left_out.items():
        more = ["..."] if len(lines) > 5 else []
        print(f"{len(lines):,} {reason}:", *lines[:5], *more, sep="\n    ", file=sys.stderr)
    if not found:
        hint = " --steps N reports unfinished runs up to step N." if "unfinished" in left_out else ""
        sys.exit(f"{options.folder} holds no finished run to report.{hint}")
    for line in mixed_code(runs)[:5]:
        print(line, file=sys.stderr)
    out = (options.out or Path("report", options.experiment or "")).expanduser()
    write_report(runs, left_out, out, options.setups)
    print(out / "report.md")


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    try:
        report(*tyro.cli(Options, description=__doc__, return_unknown_args=True))
    except OSError as error:
        sys.exit(f"Could not write the report: {error}")
