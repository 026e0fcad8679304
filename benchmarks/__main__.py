"""`python -m benchmarks`"""

import json
import subprocess
import time
from dataclasses import asdict
from datetime import datetime
from pathlib import Path

import click

from benchmarks import environments, page, table
from benchmarks.environments import ROOT
from benchmarks.groups import GROUPS
from benchmarks.harness import QUICK, Bench, Scale

HOME = ROOT / ".bench"


def _names(_context: click.Context, option: click.Parameter, given: str | None) -> list[str]:
    return [click.Choice(GROUPS).convert(name.strip(), option, None) for name in given.split(",")] if given else []


@click.command()
@click.option("--only", metavar="NAME,...", callback=_names, help=f"Some of: {', '.join(GROUPS)}.")
@click.option("--quick", is_flag=True, help="Small sizes, for which the targets are not meant.")
@click.option("--without-peers", is_flag=True, help="Measure only today's capacity and the bare libraries.")
def main(only: list[str], quick: bool, without_peers: bool) -> None:
    """Measure capacity beside its peers. A run without options rewrites docs/benchmarks.md and its chart."""
    HOME.mkdir(exist_ok=True)
    scale, tables = QUICK if quick else Scale(), {}
    results = {"machine": page.machine(HOME), "scale": asdict(scale), "groups": {}}
    results_file = HOME / f"results-{datetime.now():%Y%m%d-%H%M%S}.json"
    for name in only or GROUPS:
        (title, measure), began_s = GROUPS[name], time.monotonic()
        with Bench(HOME, scale, not without_peers) as bench:
            rows, raw = measure(bench)
        tables[name], took_s = table.markdown(rows), time.monotonic() - began_s
        click.echo(f"{title} ({took_s:.0f} s)\n\n{tables[name]}\n")
        judged = [asdict(row) | {"goal": row.goal and row.goal.name, "verdict": row.verdict} for row in rows]
        results["groups"][name] = {"rows": judged, "raw": raw, "took_s": took_s}
        results_file.write_text(json.dumps(results, indent=1))
    click.echo(f"The raw figures are in {results_file}")
    if not (only or quick or without_peers):
        _publish(results_file, tables | {"machine": results["machine"]})


def _publish(results_file: Path, parts: dict[str, str]) -> None:
    docs = ROOT / "docs" / "benchmarks.md"
    draw = [environments.python_of("chart", HOME), "-m", "benchmarks.chart", results_file, docs.with_suffix(".svg")]
    subprocess.run(draw, cwd=ROOT, check=True)
    docs.write_text(page.filled(docs.read_text(), parts))


if __name__ == "__main__":
    main()
