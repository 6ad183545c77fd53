"""Draw the speed-ups in the benchmark's JSON as an SVG bar chart."""

from __future__ import annotations

import argparse
import itertools
from pathlib import Path
from xml.sax.saxutils import escape

from . import report

WIDTH, LABELS, LONGEST_BAR, LINE = 760, 290, 400, 20
JOBS = {"generating": "generate()", "prompt": "Reading a prompt", "step": "A fine-tuning step"}
"""The tables of whole jobs, with their headings."""
OURS, INK, FAINT = "#2563eb", "#1f2937", "#9ca3af"


def _text(x: float, y: float, text: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y + 14}" {style}>{escape(text)}</text>'


def _mark(x: float, y: float, height: float, colour: str, width: float = 2) -> str:
    return f'<rect x="{x:.1f}" y="{y}" width="{width:.1f}" height="{height}" fill="{colour}"/>'


def _speed_ups(row: report.Row) -> dict[str, float]:
    """By what each is over. A whole job times itself, against transformers."""
    return {"transformers": float(row.figures["speed-up"])} if "speed-up" in row.figures else row.ratios


def _ratios(row: report.Row) -> tuple[float, float]:
    """Ours and the best other library's (0 if none is recorded), both over the row's second candidate."""
    return next(iter(_speed_ups(row).values())), row.recorded or 0.0


def draw(rows: list[report.Row], device: str) -> str:
    unit = LONGEST_BAR / max(1, *(max(_ratios(row)) for row in rows))
    shapes, y = [_text(12, 8, device, 'font-size="15" font-weight="bold"')], 8
    shapes += [_mark(380, 12, 14, OURS, 20), _text(406, 8, "dnnl_torch")]
    if any(_ratios(row)[1] for row in rows):
        shapes += [_mark(500, 9, 20, INK), _text(508, 8, "best other library, in an earlier run")]
    for group, members in itertools.groupby(rows, lambda row: row.group or row.suite):
        y += LINE * 3 // 2
        for index, row in enumerate(members):
            if index == 0:
                heading = f"{JOBS.get(group, group)}: speed over {next(iter(_speed_ups(row)))}"
                shapes.append(_text(12, y, heading, 'font-weight="bold"'))
            y += LINE
            ours, other = _ratios(row)
            shapes += [
                _text(LABELS - 8, y, row.name, 'text-anchor="end"'),
                _mark(LABELS, y + 3, LINE - 6, OURS, ours * unit),
                _mark(LABELS + unit, y, LINE, FAINT, 1),
                _mark(LABELS + other * unit - 1, y + 1, LINE - 2, INK) if other else "",
                _text(LABELS + max(ours, other, 1) * unit + 8, y, f"{ours:#.3g}x"),
            ]
    height = y + LINE + 12
    style = f'font-family="sans-serif" font-size="13" fill="{INK}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" viewBox="0 0 {WIDTH} {height}" {style}>'
    return "\n".join(filter(None, (opening, _mark(0, 0, height, "white", WIDTH), *shapes, "</svg>\n")))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("results", nargs="+", type=Path, help="files that `python -m benchmarks --json` wrote")
    parser.add_argument("chart", type=Path, help="the SVG file to write")
    parser.add_argument("--groups", nargs="+", type=str.lower, default=list(JOBS), help="tables to draw")
    options = parser.parse_args(argv)
    if options.chart.suffix.lower() != ".svg" or not options.chart.parent.is_dir():
        parser.error(f"chart is {options.chart}; expected a name ending in .svg, in a folder that exists")
    try:
        machine, rows = report.load(options.results)
    except ValueError as error:
        parser.error(str(error))
    drawn = [row for row in rows if _speed_ups(row)]
    groups = {row.group.lower() or row.suite: None for row in drawn}
    if missing := [group for group in options.groups if group not in groups]:
        parser.error(f"the results have no timed group {missing[0]!r}; they have {', '.join(map(repr, groups))}")
    chosen = [row for name in options.groups for row in drawn if name == (row.group.lower() or row.suite)]
    options.chart.write_text(draw(chosen, str(machine["device"])))


if __name__ == "__main__":
    main()
