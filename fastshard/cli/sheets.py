"""Draws a contact sheet, as one HTML page or one PNG."""

from __future__ import annotations

import base64
import html
import io
import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from PIL import Image, ImageDraw, ImageFont, PngImagePlugin

from fastshard.cli.output import printable

SIDE = 224
MAKER = "fastshard show"
_HTML_START = f'<!doctype html>\n<meta name="generator" content="{MAKER}">\n'
_OURS = re.compile(
    re.escape(_HTML_START.encode()) + rb"|\x89PNG.{33}tEXtSoftware\x00" + MAKER.encode(),  # the chunk after the header
    re.DOTALL,
)
_HEAD = f"""<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
:root {{ color-scheme: light dark; font: 13px/1.35 system-ui, sans-serif }}
h1 {{ font-size: 16px }}
main {{ display: flex; flex-wrap: wrap; gap: 16px }}
figure {{ margin: 0; width: min-content; min-width: {SIDE}px; overflow-wrap: anywhere }}
figure div {{ display: flex; gap: 4px }}
img {{ width: {SIDE}px; height: {SIDE}px; object-fit: contain; background: #8882 }}
p {{ margin: 2px 0 }}
</style>
"""
_GAP, _LINE, _MOST_LINES, _WIDTH = 12, 17, 8, 1460
# Pillow's own font has little beyond ASCII.
_FONTS = ("DejaVuSans.ttf", "NotoSans-Regular.ttf", "Arial Unicode.ttf")


class Card(NamedTuple):
    key: str
    shard: str
    images: list[Image.Image]
    lines: list[str]


def is_ours(path: str) -> bool:
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        return _OURS.match(file.read(200)) is not None


def as_html(title: str, cards: Sequence[Card]) -> bytes:
    heading = f"<title>{_escaped(title)}</title>\n<h1>{_escaped(title)}</h1>\n"
    return f"{_HTML_START}{_HEAD}{heading}<main>\n{''.join(map(_figure, cards))}</main>\n".encode()


def _figure(card: Card) -> str:
    images = "".join(map(_inline, card.images))
    caption = f"<b>{_escaped(card.key)}</b>" + "".join(f"<p>{_escaped(line)}</p>" for line in card.lines)
    return f'<figure title="{_escaped(card.shard)}"><div>{images}</div><figcaption>{caption}</figcaption></figure>\n'


def _escaped(text: str) -> str:
    return html.escape(printable(text))


def _inline(image: Image.Image) -> str:
    image.save(file := io.BytesIO(), "JPEG", quality=88)
    return f'<img alt="" src="data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}">'


def as_png(title: str, cards: Sequence[Card]) -> bytes:
    font = _font()
    slots = max(len(card.images) for card in cards)
    width, top = max(1, slots) * SIDE, (SIDE + 4) * bool(slots)
    captions = [
        [part for line in (card.key, *card.lines) for part in _wrapped(line, font, width)][:_MOST_LINES]
        for card in cards
    ]
    height = top + _LINE * max(map(len, captions))
    columns = max(1, min(len(cards), _WIDTH // (width + _GAP)))
    rows = -(-len(cards) // columns)
    sheet = Image.new("RGB", (_GAP + columns * (width + _GAP), 2 * _GAP + _LINE + rows * (height + _GAP)), "white")
    draw = ImageDraw.Draw(sheet)
    draw.text((_GAP, _GAP), printable(title), "black", font)
    for number, (card, caption) in enumerate(zip(cards, captions)):
        x, y = _GAP + number % columns * (width + _GAP), 2 * _GAP + _LINE + number // columns * (height + _GAP)
        for slot, image in enumerate(card.images):
            left = x + slot * SIDE
            sheet.paste("#eee", (left, y, left + SIDE, y + SIDE))
            sheet.paste(image, (left + (SIDE - image.width) // 2, y + (SIDE - image.height) // 2))
        for row, line in enumerate(caption):
            draw.text((x, y + top + row * _LINE), line, "black", font)
    (info := PngImagePlugin.PngInfo()).add_text("Software", MAKER)
    sheet.save(file := io.BytesIO(), "PNG", pnginfo=info)
    return file.getvalue()


def _font() -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    for name in _FONTS:
        try:
            return ImageFont.truetype(name, 12)
        except (OSError, ImportError):
            continue
    return ImageFont.load_default()


def _wrapped(text: str, font: ImageFont.FreeTypeFont | ImageFont.ImageFont, width: int) -> list[str]:
    lines, text = [""], printable(text)
    if not isinstance(font, ImageFont.FreeTypeFont):
        text = text.encode("latin-1", "backslashreplace").decode("latin-1")
    for word in re.findall(r"\S{1,16}\s?", text):
        if font.getlength(lines[-1] + word.rstrip()) > width and lines[-1]:
            lines.append("")
        lines[-1] += word
    return lines
