"""Write an index beside each shard, for instant counts and checksums."""

from __future__ import annotations

import argparse

from fastshard.cli.output import counted, error_text, print_json, print_message, progress
from fastshard.cli.shards import add_shard_arguments, at_least, named_shards
from fastshard.errors import redacted


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_shard_arguments(parser)
    parser.add_argument("--missing", action="store_true", help="keep the indexes and seek points that are fresh")
    parser.add_argument("--force", action="store_true", help="also replace a fresh index whose checksums differ")
    parser.add_argument("--seek-points", action="store_true", help="also store where each JPEG's blocks begin")
    parser.add_argument(
        "--jobs", type=at_least(1), metavar="N", help="shards to read at once (default: one a core, at least 8)"
    )


def run(args: argparse.Namespace) -> int:
    from fastshard.shards.indexing import index_shard, reading_threads
    from fastshard.shards.seekpoints import has_newer_points, shards_for_points, write_seek_points
    from fastshard.shards.sidecars import stream_index
    from fastshard.shards.threads import in_threads

    urls, options = named_shards(args)
    with_points = set(shards_for_points(urls) if args.seek_points else ())

    def index(url: str) -> dict:
        try:
            kept = stream_index(url, options)[0] if args.missing else None
            samples = kept.samples if kept else index_shard(url, args.require_end, args.storage_options, args.force)
            if url in with_points and not (kept and has_newer_points(url)):
                write_seek_points(url, options)
            return {"shard": redacted(url), "samples": samples, "kept": kept is not None}
        except (ValueError, OSError) as error:
            return {"shard": redacted(url), "error": error_text(error)}

    results = []
    with progress(len(urls), "shard", "indexing") as bar:
        for result in in_threads(index, urls, args.jobs or reading_threads()):
            results.append(result)
            if "error" in result and not args.json:
                bar.clear()
                print_message(result["error"])
            bar.update(1)
    samples = sum(result.get("samples", 0) for result in results)
    failed, kept = (sum(bool(result.get(name)) for result in results) for name in ("error", "kept"))
    if args.json:
        print_json({"samples": samples, "failed": failed, "shards": results})
    else:
        notes = f"; {kept:,} had an index already" * bool(kept) + f"; {failed:,} failed" * bool(failed)
        print(f"indexed {counted(samples, 'sample')} in {counted(len(urls) - failed, 'shard')}{notes}")
    return int(failed > 0)
