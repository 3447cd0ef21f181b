"""Draw the README's chart from the table of image recipes in docs/performance.md."""

import re
from html import escape
from pathlib import Path

from benchmarks.chart import ACCENT, INK

DOCS = Path(__file__).parent.parent / "docs"
SHOWN = ("hand-written", "reference", "timm-loader", "clip", "simclr", "dino", "diffusers")
WIDTH, LEFT, LONGEST, ROW, TOP = 760, 390, 320, 20, 26
TITLE = "Times as fast as webdataset or torch's loader, with the same image code"


def recipes(page: str) -> dict[str, tuple[str, float]]:
    """What each recipe runs, and its ratio on the originals, which is the first in its row."""
    table = page.partition("\n| recipe |")[2].partition("\n\n")[0]
    rows = re.findall(r"^\| `(.+?)` \| (.+?) \| [\d,]+ \| ([\d.]+)x", table, re.MULTILINE)
    return {name: (text, float(ratio)) for name, text, ratio in rows}


def draw(page: str) -> str:
    """The best-known recipes, and the one that gains least."""
    every = recipes(page)
    least = min(every, key=lambda name: every[name][1])
    rows = sorted((every[name] for name in dict.fromkeys([*SHOWN, least])), key=lambda row: -row[1])
    unit, bottom = LONGEST / rows[0][1], TOP + ROW * len(rows)
    shapes = [f'<text y="14" font-weight="600" font-size="14">{escape(TITLE)}</text>']
    for number, (text, ratio) in enumerate(rows):
        y = TOP + ROW * number
        shapes.append(
            f'<text x="{LEFT - 8}" y="{y + 12}" text-anchor="end">{escape(text)}</text>'
            f'<rect x="{LEFT}" y="{y}" width="{unit * ratio:.1f}" height="15" fill="{ACCENT}"/>'
            f'<text x="{LEFT + unit * ratio + 6:.0f}" y="{y + 12}" font-weight="600">{ratio:.1f}x</text>'
        )
    shapes.append(
        f'<path d="M{LEFT + unit:.1f} {TOP - 3}V{bottom}" stroke="{INK}" stroke-dasharray="3 2"/>'
        f'<text x="{LEFT + unit:.0f}" y="{bottom + 12}" text-anchor="middle" font-size="12">1x: before</text>'
    )
    height = bottom + 16
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}" '
        f'role="img" font-family="system-ui, sans-serif" font-size="13" fill="{INK}">\n'
        f"<title>{escape(TITLE)}</title>\n" + "\n".join(shapes) + "\n</svg>\n"
    )


if __name__ == "__main__":
    (DOCS / "recipes.svg").write_text(draw((DOCS / "performance.md").read_text()))
