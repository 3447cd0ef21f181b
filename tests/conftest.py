from pathlib import Path

import pytest
from shardlib import make_shards


def pytest_addoption(parser):
    parser.addoption("--tar-corpus", type=Path, help="a folder of tar files to compare with GNU tar")


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def shards(tmp_path_factory):
    """203 samples in 7 uneven shards; a sample's label is its number."""
    return make_shards(tmp_path_factory.mktemp("shards"), [40, 40, 3, 40, 17, 40, 23])
