"""Draw the rates in a results file, from `python -m benchmarks --json`, as an SVG for light and dark pages."""

import argparse
import json
from collections.abc import Iterator
from html import escape
from pathlib import Path

from benchmarks.contenders import FLOOR, SUBJECT
from benchmarks.report import marks

WIDTH, LEFT, LONGEST, ROW = 760, 150, 470, 19
# An image cannot learn its page's theme, so each colour has a contrast of 4:1 or more on both white and #0d1117.
INK, ACCENT = "#757d87", "#2778e0"


def draw(report: dict) -> str:
    """Return a panel of bars for each workload, fastest first, each panel on its own scale from zero."""
    shapes, y, notes = [], 0, {}
    for result in report["results"]:
        measured = {name: figures for name, figures in result["contenders"].items() if figures}
        if not measured:
            continue
        title = f"{result['summary']}: {result['ratio']:.2f}x" if result["ratio"] else result["summary"]
        shapes.append(_text(0, y := y + ROW, title, 'font-weight="600" font-size="14"'))
        y += 4
        for shape in _bars(measured, notes):
            shapes.append(f'<g transform="translate(0 {(y := y + ROW)})">{shape}</g>')
        y += ROW
    host = report["machine"]
    caption = f"Samples per second, and fastshard's ratio to the fastest peer. {host['cpu']}, {host['cores']} cores."
    for line in [caption, *(f"[{number}] {note}" for note, number in notes.items())]:
        shapes.append(_text(0, y := y + 16, line, 'font-size="12"'))
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{y + 8}" viewBox="0 0 {WIDTH} {y + 8}" '
        f'role="img" font-family="system-ui, sans-serif" font-size="13" fill="{INK}">\n'
        f"<title>{escape(caption)}</title>\n" + "\n".join(shapes) + "\n</svg>\n"
    )


def _bars(measured: dict[str, dict], notes: dict[str, int]) -> Iterator[str]:
    rates = {name: figures["samples_per_second"] for name, figures in measured.items()}
    for name in sorted(rates, key=rates.__getitem__, reverse=True):
        length = LONGEST * rates[name] / max(rates.values())
        emphasis = f'fill="{ACCENT}" font-weight="700"' if name == SUBJECT else ""
        paint = f'fill="none" stroke="{INK}" stroke-dasharray="3 2"' if name == FLOOR else emphasis or 'opacity="0.6"'
        yield (
            _text(LEFT - 8, 0, name, f'text-anchor="end" {emphasis}')
            + f'<rect x="{LEFT}" y="-11" width="{length:.1f}" height="13" {paint}/>'
            + _text(LEFT + length + 6, 0, f"{rates[name]:,.0f}{marks(measured[name], notes)}", emphasis)
        )


def _text(x: float, y: float, text: str, attributes: str) -> str:
    return f'<text x="{x:.0f}" y="{y}" {attributes}>{escape(text)}</text>'


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("results", type=Path, metavar="RESULTS.json")
    parser.add_argument("chart", type=Path, metavar="OUT.svg")
    args = parser.parse_args()
    try:
        args.chart.write_text(draw(json.loads(args.results.read_text())))
    except OSError as error:
        parser.error(str(error))
    except (ValueError, KeyError, TypeError):
        parser.error(f"{args.results} holds no rates; write it with python -m benchmarks --json, without --memory")


if __name__ == "__main__":
    main()
