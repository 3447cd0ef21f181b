"""Install each peer that needs one in an environment of its own, which shares this one's torch.

Pillow-SIMD needs the headers of libjpeg and zlib. FFCV needs Debian's pkg-config, libturbojpeg0-dev and
libopencv-dev, and SPDL and torchcodec its libavdevice59 and libavfilter8. A peer that fails to install is reported
and skipped.
"""

import argparse
import os
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

from benchmarks.environments import CACHE, OFFLINE, READY, RECIPES, folder_of


def install(name: str, data: Path) -> None:
    """Build the environment afresh. It counts as installed only once its peer imports."""
    folder, recipe = folder_of(name, data), RECIPES[name]
    venv.create(folder, clear=True, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    # Later on the path than the environment's own packages, so that Pillow-SIMD hides Pillow. pip comes this way too.
    (packages / "shared.pth").write_text("".join(f"{path}\n" for path in site.getsitepackages()))
    steps = [["-m", "pip", "install", *arguments.split()] for arguments in recipe.pip] + [["-c", recipe.check]]
    for step in steps:
        subprocess.run(
            [folder / "bin/python", *step],
            env={**os.environ, **OFFLINE, **recipe.build_env},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            check=True,
        )
    (folder / READY).write_text(repr(recipe))


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.setup_peers", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="PEER", help=f"of {', '.join(RECIPES)} (default: all)")
    parser.add_argument("--data", type=Path, default=CACHE, metavar="DIR", help="as for python -m benchmarks")
    args = parser.parse_args()
    if unknown := set(args.names) - set(RECIPES):
        parser.error(f"no peer is named {min(unknown)}; choose from {', '.join(RECIPES)}")
    data, failed = args.data.expanduser().resolve(), False
    for name in args.names or RECIPES:
        ready = folder_of(name, data) / READY
        try:
            if not ready.exists() or ready.read_text() != repr(RECIPES[name]):
                print(f"{name}: installing", flush=True)
                install(name, data)
            print(f"{name}: ready", flush=True)
        except subprocess.CalledProcessError as error:
            failed = True
            shutil.rmtree(ready.parent)
            print(*error.output.splitlines()[-25:], sep="\n", file=sys.stderr)
            print(f"{name}: failed, so benchmarks will skip it; --help lists the system packages", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
