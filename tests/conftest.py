import os
from pathlib import Path

import pytest
import servers
from deadline import HardDeadline
from shardlib import FORKS_BY_DEFAULT, make_shards


def pytest_addoption(parser):
    parser.addoption("--tar-corpus", type=Path, help="a folder of tar files to compare with GNU tar")
    parser.addoption("--photos", type=Path, help="a folder of JPEG files to compare with Pillow")
    parser.addoption("--programs", type=int, default=40, help="how many pipelines the test of the promises draws")
    parser.addoption("--soak-epochs", type=int, default=60, help="the length of the soak test")


def pytest_configure(config):
    config.pluginmanager.register(HardDeadline())


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True, scope="session")
def torchs_loader_forks():
    """Only so does the reference take lambdas. Our loader keeps Python's default start method."""
    if FORKS_BY_DEFAULT:
        return
    from torch.utils.data import DataLoader

    def get_iterator(loader, stock=DataLoader._get_iterator):
        if loader.num_workers and loader.multiprocessing_context is None:
            loader.multiprocessing_context = "fork"
        return stock(loader)

    DataLoader._get_iterator = get_iterator


@pytest.fixture(scope="session")
def shards(tmp_path_factory):
    """203 samples in 7 uneven shards; a sample's label is its number."""
    return make_shards(tmp_path_factory.mktemp("shards"), [40, 40, 3, 40, 17, 40, 23])


@pytest.fixture(autouse=True, scope="session")
def loopback_only():
    """No proxy, no account of the user's, and no instance-metadata look-up."""
    accounts = "AWS_", "AZURE_", "FSSPEC_", "GCE_", "GOOGLE_", "HF_TOKEN"
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.lower().endswith("_proxy") or name.startswith(accounts):
                patch.delenv(name)
        for name, value in servers.clouds.ENVIRONMENT.items():
            patch.setenv(name, value)
        patch.setenv("AWS_CONFIG_FILE", os.devnull)
        patch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)
        yield


@pytest.fixture
def nginx(tmp_path_factory):
    with servers.run_nginx(tmp_path_factory.mktemp("nginx")) as server:
        yield server


@pytest.fixture(scope="session")
def s3_endpoint(tmp_path_factory, loopback_only):
    with servers.run_s3(tmp_path_factory.mktemp("s3")) as endpoint:
        yield endpoint


@pytest.fixture
def s3(s3_endpoint):
    return servers.S3(s3_endpoint)


@pytest.fixture
def faulty(tmp_path_factory):
    with servers.run_faulty(tmp_path_factory.mktemp("faulty")) as server:
        yield server
