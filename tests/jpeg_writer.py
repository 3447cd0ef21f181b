"""Writes baseline JPEGs of random coefficients, with the layouts, Huffman tables and flaws that Pillow cannot write."""

import struct

import numpy as np

DC_SYMBOLS = list(range(12))
AC_SYMBOLS = [0x00, 0xF0, *(run << 4 | size for run in range(16) for size in range(1, 11))]


def segment(marker, body):
    return struct.pack(">BBH", 0xFF, marker, len(body) + 2) + body


def random_code(random, symbols, shape):
    """Maps symbols to codes. They all have one length if `shape` is "flat", and up to 16 bits at random if not."""
    room, lengths = (1 << 16) - 1, []
    for left in reversed(range(len(symbols))):
        length = {"flat": 8, "long": int(random.integers(9, 17)), "mixed": int(random.integers(1, 13))}[shape]
        while room - (1 << 16 - length) < left:
            length += 1
        room -= 1 << 16 - length
        lengths.append(length)
    code, position = {}, 0
    for length, symbol in sorted(zip(lengths, random.permutation(symbols).tolist())):
        code[symbol] = f"{position:016b}"[:length]
        position += 1 << 16 - length
    return code


def coded(code, run, value):
    size = abs(value).bit_length()
    return code[run << 4 | size] + (f"{value if value > 0 else value + (1 << size) - 1:0{size}b}" if size else "")


def random_block(random, ac, largest, overrun):
    """The AC part of a block, which is empty, sparse or full. An `overrun` takes it past the last coefficient."""
    places = np.flatnonzero(random.random(63) < random.choice([0, 0.03, 0.3, 1])) + 1
    if overrun:
        places = [*places[places < 60], 60, 63 + overrun]
    bits, last = "", 0
    for place in places:
        size = int(largest * random.random() ** 6) + 1
        run = int(place) - last - 1
        bits += ac[0xF0] * (run // 16) + coded(ac, run % 16, size if random.random() < 0.5 else -size)
        last = int(place)
    return bits + ac[0x00] * (last < 63)


def write_jpeg(width, height, sampling=((1, 1),) * 3, *, restart=0, shape="mixed", tables=(0, 1, 1), quantizer=2,
               largest=200, overruns=None, seed=0):  # fmt: skip
    """`sampling` is (across, down) for each component, and `overruns` maps numbers of blocks to their overrun."""
    random = np.random.default_rng(seed)
    codes = {n: [random_code(random, symbols, shape) for symbols in (DC_SYMBOLS, AC_SYMBOLS)] for n in set(tables)}
    frame, scan, head = b"", b"", b"\xff\xd8"
    for c, (across, down) in enumerate(sampling):
        wide = quantizer > 255
        steps = random.integers(1, quantizer, 64, endpoint=True).astype(">u2" if wide else "u1")
        head += segment(0xDB, bytes([wide << 4 | c]) + steps.tobytes())
        frame += bytes([c + 1, across << 4 | down, c])
        scan += bytes([c + 1, tables[c] * 0x11])
    head += segment(0xC0, struct.pack(">BHHB", 8, height, width, len(sampling)) + frame)
    for number, pair in codes.items():
        for kind, code in enumerate(pair):
            counts = [sum(len(bits) == length for bits in code.values()) for length in range(1, 17)]
            head += segment(0xC4, bytes([kind << 4 | number, *counts, *code]))
    head += segment(0xDD, struct.pack(">H", restart)) + segment(0xDA, bytes([len(sampling)]) + scan + b"\0\x3f\0")

    sampling = sampling if len(sampling) > 1 else [(1, 1)]
    across, down = np.max(sampling, 0).tolist()
    mcus, block, body = -(-width // (8 * across)) * -(-height // (8 * down)), 0, b""
    for interval, first in enumerate(range(0, mcus, restart or mcus)):
        bits, previous = "", [0, 0, 0]
        for _ in range(min(restart or mcus, mcus - first)):
            for c, (across, down) in enumerate(sampling):
                dc, ac = codes[tables[c]]
                for _ in range(across * down):
                    value = int(random.integers(-largest, largest, endpoint=True))
                    bits += coded(dc, 0, value - previous[c])
                    bits += random_block(random, ac, largest, (overruns or {}).get(block))
                    previous[c], block = value, block + 1
        bits += "1" * (-len(bits) % 8)
        body += bytes([0xFF, 0xD0 + (interval - 1) % 8]) * (interval > 0)
        body += int(bits, 2).to_bytes(len(bits) // 8, "big").replace(b"\xff", b"\xff\0")
    return head + body + b"\xff\xd9"
