"""`python -m benchmarks.stores`: how many requests each store gets for a GiB, which is what it charges for."""

import os
import sys

from benchmarks import clouds
from fastshard.storage import download
from fastshard.storage.store import Store

SHARD = 256 << 20


def requests_per_gib(scheme: str, shard: bytes) -> dict[str, float]:
    with clouds.running(scheme) as cloud:
        cloud.files["data/a.tar"] = shard
        with Store(cloud.options).open_shard(f"{cloud.url}/data/a.tar") as stream:
            assert sum(map(len, iter(lambda: stream.read(1 << 20), b""))) == len(shard)
        return {kind: count * 2**30 / len(shard) for kind, count in cloud.requests.items()}


def main() -> None:
    os.environ.update(clouds.ENVIRONMENT, no_proxy="127.0.0.1")
    download.NEAR_RATE = float("inf")  # loopback would earn larger parts than a distant store gets
    shard = bytes(SHARD)
    print("| store | requests per GiB | of which |\n|---|--:|---|")
    for scheme in clouds.CLOUDS:
        try:
            counts = requests_per_gib(scheme, shard)
        except ImportError as error:
            print(f"skipped: {error}", file=sys.stderr)
            continue
        kinds = ", ".join(f"{kind} {count:,.0f}" for kind, count in sorted(counts.items()))
        print(f"| `{scheme}://` | {sum(counts.values()):,.0f} | {kinds} |")


if __name__ == "__main__":
    main()
