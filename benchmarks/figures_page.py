"""Write measured tables into the page of figures, with its summary, its plot and README's table.

A generated block lies between `<!-- begin NAME -->` and `<!-- end NAME -->`. A section's block ends
in a comment that records its machine and its comparisons of speed. The summaries are made from
those comments, so the page is all that one run needs from an earlier one.
"""

import contextlib
import io
import json
import re
from typing import NamedTuple

import harness
from harness import Speed

_RECORD = re.compile(r"^<!-- record (.*) -->$", re.MULTILINE)
_SPEED = re.compile("^" + harness.SPEED_LINE.format("(.*)") + "$", re.MULTILINE)
_TABLE = re.compile(r"^\|.*\n\| --- .*\n(?:\|.*\n)*", re.MULTILINE)


class Group(NamedTuple):
    """The cases of one job against one peer: a row of a summary."""

    label: str
    speeds: list[Speed]

    @property
    def ratios(self):
        """The speed-up, or the range of them."""
        ratios = [speed.ratio for speed in self.speeds]
        ends = dict.fromkeys(harness.number(end) for end in (min(ratios), max(ratios)))
        return " to ".join(ends) + "×"

    @property
    def verdict(self):
        missed, count = sum(not speed.met for speed in self.speeds), len(self.speeds)
        if missed == 0:
            return "met"
        return "**missed**" if missed == count else f"**missed** in {missed} of {count}"


def with_block(text, name, content):
    """The text, with `content` in place of what lay between the named markers."""
    begin, end = f"<!-- begin {name} -->", f"<!-- end {name} -->"
    before, _, rest = text.partition(begin)
    _, found, after = rest.partition(end)
    if not found:
        raise ValueError(f"Expected the markers {begin} and {end} in the page. Add them.")
    return f"{before}{begin}\n\n{content.strip()}\n{end}{after}"


def section_block(output, machine):
    """The tables that a benchmark printed, without its logs, and the record for the summaries."""
    tables = _TABLE.findall(output)
    if not tables:
        raise ValueError(f"Expected a table, but the benchmark printed: {output[-500:]!r}")
    record = {"machine": machine, "speeds": [*map(json.loads, _SPEED.findall(output))]}
    return "\n".join([*tables, f"<!-- record {json.dumps(record, ensure_ascii=False)} -->"])


def recorded(page):
    """The machines of all sections in the page, and the comparisons that have a target."""
    records = [*map(json.loads, _RECORD.findall(page))]
    speeds = [Speed(*fields) for record in records for fields in record["speeds"]]
    machines = dict.fromkeys(record["machine"] for record in records)
    return [*machines], [speed for speed in speeds if speed.target is not None]


def grouped(speeds, key):
    groups = {}
    for speed in speeds:
        groups.setdefault(key(speed), []).append(speed)
    return [*groups.values()]


def by_target(speeds):
    """A group for each job, peer and target. Its label names its cases, if they are few."""
    groups = []
    for same_peer in grouped(speeds, lambda speed: (speed.job, speed.peer)):
        for members in grouped(same_peer, lambda speed: speed.target):
            cases = "; ".join(speed.case for speed in members)
            cases = cases if len(members) <= 2 else f"{len(members)} cases"
            groups.append(Group(f"{members[0].job}: {cases}", members))
    return groups


def as_table(header, rows):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        harness.print_table(header, rows)
    return printed.getvalue()


def measured_on(machines):
    return "Measured on " + "; and on ".join(machines) + "."


def summary_block(machines, speeds, picture):
    """The table that the page leads with, the link to its plot, and the machines."""
    rows = [
        [group.label, first.peer, group.ratios, f"{first.target:g}×", group.verdict]
        for group in by_target(speeds)
        for first in group.speeds[:1]
    ]
    table = as_table(["Job", "Peer", "Speed-up", "Target", "Result"], rows)
    link = f"![Each case's speed-up over its peer, beside its target]({picture})\n"
    return "\n".join([table, link] * bool(rows) + [measured_on(machines)])


def headline_block(machines, speeds):
    """README's table: each job against its first peer, over all the cases that have a target."""
    rows = []
    for members in grouped(speeds, lambda speed: speed.job):
        job, peer = members[0].job, members[0].peer
        group = Group(job, [speed for speed in members if speed.peer == peer])
        rows.append([job, peer, group.ratios, group.verdict])
    return f"{as_table(['Job', 'Peer', 'Speed-up', 'Our targets'], rows)}\n{measured_on(machines)}"


def plot(speeds, path):
    """Draw a row for each row of the summary: a mark for each case, and a bar at the target."""
    from matplotlib.figure import Figure

    groups = by_target(speeds)
    figure = Figure(figsize=(10, 1.4 + 0.27 * len(groups)), layout="constrained")
    axes = figure.add_subplot(xscale="log", xlabel="Speed-up over the peer (1× is level with it)")
    axes.axvline(1, color="0.6", linewidth=1)
    targets = [group.speeds[0].target for group in groups]
    axes.plot(targets, range(len(groups)), "|", color="black", ms=13, mew=2, label="Target")
    for label, met, marker, colour in (
        ("Met", True, "o", "#0072b2"),
        ("Missed", False, "X", "#d55e00"),
    ):
        marks = [(s.ratio, row) for row, g in enumerate(groups) for s in g.speeds if s.met == met]
        ratios, rows = [ratio for ratio, _ in marks], [row for _, row in marks]
        axes.plot(ratios, rows, marker, color=colour, ms=7, alpha=0.85, label=label)
    axes.set_yticks(range(len(groups)), [group.label.replace("`", "") for group in groups], size=9)
    axes.set_ylim(len(groups) - 0.4, -0.6)
    peers = axes.secondary_yaxis("right")
    peers.set_yticks(range(len(groups)), [group.speeds[0].peer for group in groups], size=9)
    axes.xaxis.set_major_formatter(lambda value, _: f"{harness.number(value)}×")
    axes.xaxis.set_minor_formatter("")
    axes.grid(color="0.92")
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(path, dpi=100)


def update(name, output, machine, page, readme):
    """Put a section's output into the file `page`, and renew the summary, the plot and README."""
    picture = page.with_suffix(".png")
    text = with_block(page.read_text("utf-8"), name, section_block(output, machine))
    machines, speeds = recorded(text)
    text = with_block(text, "summary", summary_block(machines, speeds, picture.name))
    page.write_text(text, "utf-8")
    if speeds:
        plot(speeds, picture)
        headline = headline_block(machines, speeds)
        readme.write_text(with_block(readme.read_text("utf-8"), "speed", headline), "utf-8")
