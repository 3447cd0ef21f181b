"""Runs libFuzzer on one of `targets.TARGETS`; `./dev fuzz` makes the instrumented build that this needs."""

import sys
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["fastshard.shards", "fastshard.tar"]):
    from fuzz.targets import TARGETS

name, *flags = sys.argv[1:] or [""]
if name not in TARGETS:
    sys.exit(f"usage: ./dev fuzz {' | '.join(TARGETS)} [libFuzzer's flags]")
check, seeds = TARGETS[name]
corpus = Path("corpus", name)
corpus.mkdir(parents=True, exist_ok=True)
for number, seed in enumerate(seeds()):
    (corpus / f"seed-{number}").write_bytes(seed)
# A failing input lands where test_properties.py replays it.
found = Path(__file__).parent / "found" / name
defaults = ["-max_total_time=300", "-max_len=8192", "-timeout=10", "-rss_limit_mb=4096", f"-artifact_prefix={found}-"]


def run(data):
    check(data)  # libFuzzer would take a result for a verdict on the input


atheris.Setup([sys.argv[0], *defaults, *flags, str(corpus)], run)
atheris.Fuzz()
