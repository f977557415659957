"""warmfs beside its peers, row by row."""

from collections.abc import Iterable
from typing import NamedTuple

from tools.bench import settings
from tools.bench.data import MIB
from tools.bench.rows import Rival, Row
from tools.bench.runs import Entrant, Run, Runner
from tools.bench.stages import Stages
from tools.bench.tables import row, table

_COSTS = ("Requests", "MiB fetched", "CPU s per GiB", "MiB grown", "Origin CPU s")


class Outcome(NamedTuple):
    row: Row
    rival: Rival
    ours: Run
    theirs: Run

    @property
    def speed(self) -> float:
        return self.theirs["seconds"] / self.ours["seconds"]

    def misses(self) -> list[str]:
        label, (client, must, _, most_fetched) = f"{self.row.label} ({self.row.server})", self.rival
        misses = []
        if self.speed < must:
            misses.append(f"{label} is {self.speed:.2f}x as fast as {client}, not {must:g}x")
        if most_fetched and self.ours["sent"] > most_fetched * self.theirs["sent"]:
            misses.append(f"{label} fetches more than {most_fetched:g}x the bytes of {client}")
        return misses


def compare(runner: Runner, stages: Stages, rows: list[Row]) -> list[Outcome]:
    table("Work", "Client", "Seconds", "Our speed", "Must reach", "Goal", *_COSTS)
    outcomes = []
    for each, site in stages.with_sites(rows):
        peers = [settings.tried(rival.client, each.work.workload)[0] for rival in each.rivals]
        ours, *others = runner.measure(site, each.work, [Entrant("warmfs", each.our_settings), *peers])
        row(each.label, "warmfs", f"{ours['seconds']:.3f}", "", "", "", *_costs(ours))
        for rival, theirs in zip(each.rivals, others, strict=True):
            outcomes.append(outcome := Outcome(each, rival, ours, theirs))
            speed = f"**{outcome.speed:.2f}x**" if outcome.speed < rival.must else f"{outcome.speed:.2f}x"
            targets = (f"{target:g}x" if target else "" for target in (rival.must, rival.goal))
            row("", rival.client, f"{theirs['seconds']:.3f}", speed, *targets, *_costs(theirs))
    return outcomes


def try_settings(runner: Runner, stages: Stages, rows: list[Row]) -> None:
    table("Work", "Client", "Settings", "Seconds", *_COSTS)
    for each, site in stages.with_sites(rows):
        for rival in each.rivals:
            if len(entrants := settings.tried(rival.client, each.work.workload)) > 1:
                for entrant, run in zip(entrants, runner.measure(site, each.work, entrants), strict=True):
                    described = f"`{entrant.settings}`"
                    row(each.label, rival.client, described, f"{run['seconds']:.3f}", *_costs(run))


def _costs(run: Run) -> Iterable[str]:
    """A real bucket reports nothing, so there only warmfs's own counts are known."""
    for value, unit, digits in [
        (run.get("requests", run.get("own_requests")), 1, 0),
        (run.get("sent", run.get("own_bytes_fetched")), MIB, 0),
        (run["cpu"], run["moved"] / 2**30, 2),
        (run["growth"], MIB, 0),
        (run.get("origin_cpu"), 1, 2),
    ]:
        yield "" if value is None else f"{value / unit:.{digits}f}"
