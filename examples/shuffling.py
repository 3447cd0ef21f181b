"""Prints 57 samples, stored in shards of 11, under each kind of shuffle. Letters name the shards."""

import tempfile

import fastshard as wds


def show(title: str, batches: wds.WebLoader) -> None:
    print(f"{title}:")
    for (names,) in batches:
        print("   ", *names)


def main(folder: str) -> None:
    with wds.ShardWriter(f"{folder}/%d.tar", maxcount=11, verbose=0) as writer:
        for index in range(57):
            writer.write({"__key__": f"{'abcdef'[index // 11]}{index:02d}", "cls": index})

    def loader(buffer: int = 0, **options: object) -> wds.WebLoader:
        dataset = wds.WebDataset(folder, seed=0, **options).shuffle(buffer).to_tuple("__key__").batched(12)
        return wds.WebLoader(dataset, batch_size=None, num_workers=2)

    show("no shuffle", loader())
    show("buffer shuffle", loader(buffer=7, interleave=1))
    show("shard shuffle", loader(shardshuffle=True))
    show("cross-worker shuffle, after the loader", loader().unbatched().shuffle(30, seed=0).batched(12))
    show("cross-worker shuffle, in the plan (the usual way)", loader(buffer=30, shardshuffle=True))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch)
