"""Draw a contact sheet of samples with their labels and captions."""

from __future__ import annotations

import argparse
import functools
import os
from typing import TYPE_CHECKING

from fastshard.cli.labels import LABEL_FIELDS
from fastshard.cli.output import counted, error_text, print_message, printable, progress, size_text
from fastshard.cli.shards import Sample, add_shard_arguments, at_least, named_shards, survey, surveyed
from fastshard.errors import redacted
from fastshard.shards.fields import fields_of

if TYPE_CHECKING:
    from PIL.Image import Image

    from fastshard.cli.sheets import Card
    from fastshard.shards.grouping import ReadOptions

MOST_IMAGES, MOST_CHARACTERS = 4, 300  # of one sample, and of one field
FAINT = 32  # a mask whose values stay below this would look black


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_shard_arguments(parser, reports=False)
    add = parser.add_argument
    add("-o", "--output", default="sheet.html", metavar="FILE", help="an .html or .png file (default: %(default)s)")
    add("-n", "--samples", type=at_least(1), default=48, metavar="N", help="samples to show (default: %(default)s)")
    add("--force", action="store_true", help="overwrite FILE even if this command did not make it")


def run(args: argparse.Namespace) -> int:
    from fastshard.cli import sheets
    from fastshard.shards.threads import in_threads
    from fastshard.storage.publish import PendingFile

    formats = {".html": sheets.as_html, ".htm": sheets.as_html, ".png": sheets.as_png}
    if (draw := formats.get(os.path.splitext(args.output)[1].lower())) is None:
        raise ValueError(f"the output's name must end in .html or .png, but is {args.output!r}")
    if os.path.lexists(args.output) and not (args.force or sheets.is_ours(args.output)):
        raise ValueError(f"{args.output} exists, and 'fastshard show' did not make it; pass another -o, or --force")
    urls, options = named_shards(args)
    chosen = surveyed(urls, args.samples)
    shares = [(url, len(range(number, args.samples, len(chosen)))) for number, url in enumerate(chosen)]
    cards: list[Card] = []
    status = 0
    with PendingFile(args.output) as file:
        with progress(len(chosen), "shard", "reading") as bar:
            for found in in_threads(lambda share: _cards(share[0], share[1], options), shares):
                for card in found:
                    if isinstance(card, Exception):
                        print_message(error_text(card))
                        status = 1
                    else:
                        cards.append(card)
                bar.update(1)
        if not cards:
            raise ValueError("there is no sample to show")
        names = redacted(args.shards[0]) + " and more" * (len(args.shards) > 1)
        file.write(draw(f"{counted(len(cards), 'sample')} from {names}", cards))
    print(printable(f"wrote {counted(len(cards), 'sample')} to {args.output}"))
    return status


def _cards(url: str, count: int, options: ReadOptions) -> list[Card | Exception]:
    from fastshard.packing.companions import class_names

    names = {str(label): name for label, name in enumerate(class_names(url, options.store))}
    card = functools.partial(_card, names=names)
    return [item if isinstance(item, Exception) else card(item) for item in survey(url, options, count, budget=None)]


def _card(sample: Sample, names: dict[str, str]) -> Card:
    """Only images and text are decoded, so nothing here unpickles or needs torch."""
    from fastshard.cli.sheets import Card
    from fastshard.codecs import IMAGE_EXTENSIONS, decoders, text
    from fastshard.codecs.table import extension_of

    card = Card(sample["__key__"], redacted(sample["__url__"]), [], [])
    for field, data in fields_of(sample).items():
        extension = extension_of(field)
        if extension in IMAGE_EXTENSIONS and len(card.images) < MOST_IMAGES:
            try:
                card.images.append(_thumbnail(data))
            except Exception as error:  # Pillow's plugins raise many kinds
                card.lines.append(f"{field} cannot be decoded: {error}")
        elif decoders.get(extension) in (text.label_loads, text.text_loads, text.json_loads):
            value = " ".join(data[: 8 * MOST_CHARACTERS].decode("utf-8-sig", "backslashreplace").split())
            if field in LABEL_FIELDS and value in names:
                value += f" ({names[value]})"
            card.lines.append(f"{field}: {value[:MOST_CHARACTERS]}{'...' * (len(value) > MOST_CHARACTERS)}")
        else:
            card.lines.append(f"{field}: {size_text(len(data))}")
    return card


def _thumbnail(data: bytes) -> Image:
    """The pixels as training gets them, without Exif's rotation. Depth maps and faint masks are stretched."""
    import numpy as np
    from PIL import Image

    from fastshard.cli.sheets import SIDE
    from fastshard.codecs.images import image_loads

    image = image_loads("pil", data)
    pixels = np.asarray(image)
    if not data.startswith(b"\xff\xd8") and (pixels == pixels[..., :1]).all():
        try:
            values = np.nan_to_num(image_loads("native", data), posinf=0, neginf=0)
        except ValueError:  # 16-bit colour
            values = pixels
        if values.ndim == 2 and (values.dtype != np.uint8 or pixels.max() < FAINT):
            values = values.astype(np.float64) - min(0, values.min())
            image = Image.fromarray((values * 255 / (values.max() or 1)).astype(np.uint8))
    scale = SIDE / max(image.size)
    size = max(1, round(image.width * scale)), max(1, round(image.height * scale))
    return image.resize(size, Image.Resampling.BICUBIC if scale < 1 else Image.Resampling.NEAREST)
