"""open_clip and timm give the same samples with fastshard standing in for webdataset."""

import json
from pathlib import Path

from shardlib import image_fields, make_shards, run_script

PROGRAM = """
    import json, sys, torch
    from torchvision import transforms as T
    sys.path.insert(0, sys.argv[1])
    from benchmarks import readers

    readers.stand_in(sys.argv[2])
    shards, transform, found = sys.argv[3:], T.Compose([T.Resize((16, 16)), T.PILToTensor()]), {}
    for train in (False, True):
        batches = readers.open_clip_loader(shards, 48, 4, 2, transform, train)
        clip = [(batch["image"], batch["text"]) for batch in batches]
        timm = torch.utils.data.DataLoader(readers.timm_dataset(shards, 48, 4, transform, train), 4, num_workers=2)
        for name, batches in {"open_clip": clip, "timm": timm}.items():
            samples = [(label.tolist(), image.tolist()) for batch in batches for image, label in zip(*batch)]
            found[f"{name} {train}"] = samples if name == "timm" and not train else sorted(samples)
    from timm.data.readers import reader_wds
    print(json.dumps([reader_wds.url_opener.__module__, found]))
"""


def test_the_same_samples(tmp_path):
    shards = make_shards(tmp_path, [12] * 4, image_fields)
    (module, ours), (_, theirs) = (
        json.loads(run_script(tmp_path, PROGRAM, Path(__file__).parents[2], library, *shards))
        for library in ("fastshard", "webdataset")
    )
    assert module.startswith("fastshard.")
    assert [len(samples) for samples in ours.values()] == [48] * 4
    assert ours == theirs
