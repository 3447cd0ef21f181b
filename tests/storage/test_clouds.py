"""S3, Google's and Azure's stores and the Hub, with their real clients against mocks."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from servers import clouds, free_port
from shardlib import make_shards
from test_storage import DATA, MIB, drain

import fastshard
from fastshard.storage import download, retry
from fastshard.storage.store import Store
from fastshard.storage.urls import expand_urls


@pytest.fixture(params=clouds.CLOUDS)
def cloud(request):
    with clouds.running(request.param) as server:
        yield server


def upload(cloud, folder):
    cloud.files.update({f"d/{path.name}": path.read_bytes() for path in Path(folder).glob("*.*")})


def test_ranges_sizes_and_missing_objects(cloud):
    cloud.files |= {"d/a b#.tar": DATA, "empty": b""}
    store, url = Store(cloud.options), f"{cloud.url}/d/a b#.tar"
    assert drain(store.open_shard(url)) == DATA and store.size(url) == len(DATA)
    for start, stop in (0, 1), (77, 3 * MIB), (5 * MIB, 9 * MIB), (len(DATA), None), (9 * MIB, None):
        assert store.read(url, start, stop) == DATA[start:stop]
    assert store.read(f"{cloud.url}/empty") == b"" and store.size(f"{cloud.url}/empty") == 0
    with pytest.raises(FileNotFoundError, match="404"):
        store.read(f"{cloud.url}/missing")


def test_a_part_is_one_request(cloud, monkeypatch):
    monkeypatch.setattr(download, "NEAR_PART", MIB)
    cloud.files["a.tar"] = DATA
    assert drain(Store(cloud.options).open_shard(f"{cloud.url}/a.tar")) == DATA
    assert cloud.requests == {"read": 6} | ({"resolvers": 1} if cloud.url.startswith("hf") else {})


@pytest.mark.parametrize("new", [DATA[::-1], DATA[:100]], ids=["same size", "shorter"])
def test_a_replaced_object_is_noticed(cloud, new):
    cloud.files["a.tar"] = DATA
    stream = Store(cloud.options).open_shard(f"{cloud.url}/a.tar")
    assert stream.size == len(DATA)
    cloud.files["a.tar"] = new
    with pytest.raises(OSError, match="changed while"):
        drain(stream)


def test_a_cached_copy_is_checked(cloud, tmp_path):
    store = Store(cloud.options, tmp_path)
    for cloud.files["a.tar"] in b"old", b"new":
        assert drain(store.open_shard(f"{cloud.url}/a.tar")) == cloud.files["a.tar"]
        (copy,) = tmp_path.iterdir()
        copy.write_bytes(b"hit" + copy.read_bytes()[3:])
        assert drain(store.open_shard(f"{cloud.url}/a.tar")) == b"hit"


def test_globs_and_folders(cloud):
    names = ["d/a.tar", "d/a.tar.fsidx", "d/b.tar.zst", "d/odd", "d/sub/c.tar", "top.tar"]
    cloud.files |= dict.fromkeys(names, b"x")
    found = {"d": [0, 2], "d/": [0, 2], "d/*.tar*": [0, 2], "d/**/*.tar": [0, 4], "*/s*/*": [4], "d/odd": [3], "": [5]}
    for pattern, numbers in found.items():
        assert expand_urls(f"{cloud.url}/{pattern}", cloud.options) == [f"{cloud.url}/{names[n]}" for n in numbers]
    with pytest.raises(FileNotFoundError, match="no shard"):
        expand_urls(f"{cloud.url}/e/*.tar", cloud.options)


@pytest.mark.parametrize("may_list", [True, False])
def test_one_listing_gives_the_counts_and_the_local_fingerprint(cloud, tmp_path, may_list):
    paths = make_shards(tmp_path, [n % 5 for n in range(40)])
    fastshard.build_index(paths[:-1])
    (tmp_path / "sizes.json").write_text(json.dumps({"shard-000.tar": 99, "shard-039.tar": 4}))
    upload(cloud, tmp_path)
    cloud.may_list = may_list
    dataset = fastshard.WebDataset(f"{cloud.url}/d/shard-{{000..039}}.tar", storage_options=cloud.options)
    loader = fastshard.DataLoader(dataset, 1)
    assert len(loader) == 80
    loader.load_state_dict(fastshard.DataLoader(fastshard.WebDataset(paths), 1).state_dict())
    assert not may_list or (cloud.requests["list"] <= 2 and cloud.requests["read"] + cloud.requests["stat"] <= 4)
    assert [int(batch["__key__"][0]) for batch in loader] == list(range(80))


@pytest.mark.parametrize(
    ("cloud", "status", "code", "remedy"),
    [
        ("s3", 400, "ExpiredToken", "Renew"),
        ("s3", 403, "RequestTimeTooSkewed", "clock"),
        ("s3", 403, "InvalidObjectState", "Restore"),
        ("s3", 403, "SignatureDoesNotMatch", "credentials"),
        ("az", 409, "BlobArchived", "Restore"),
        ("az", 403, "AuthenticationFailed", "credentials"),
        ("gs", 403, "", "credentials"),
        ("gs", 401, "", "credentials"),
    ],
    indirect=["cloud"],
)
def test_a_refusal_keeps_the_stores_own_cause(cloud, status, code, remedy):
    cloud.refusal, store = (status, code, "Its own words about dummy-secret."), Store(cloud.options)
    for ask in store.read, store.size, lambda url: expand_urls(f"{url}/", cloud.options):
        with pytest.raises(PermissionError, match=rf"{code}.*Its own words.*{remedy}") as caught:
            ask(f"{cloud.url}/a.tar")
        assert "secret" not in cloud.options or "dummy-secret" not in str(caught.value)


def test_a_store_that_never_answered_fails_soon(monkeypatch):
    monkeypatch.setattr(retry, "UNREACHABLE_SECONDS", 0.01)
    monkeypatch.setattr(retry, "RETRY_SECONDS", 999)
    options = {"anon": True, "endpoint_url": f"http://127.0.0.1:{free_port()}"}
    with pytest.raises(OSError, match="gave up"):
        Store(options | {"config_kwargs": {"retries": {"max_attempts": 0}}}).read("s3://unheard-of/a.tar")


TOUCH_AND_FORK = """
import json, sys, fastshard, psutil, torch
for url, options in json.loads(sys.argv[1]):
    dataset = fastshard.WebDataset(f"{url}/d/*.tar", storage_options=options)
    ours = fastshard.DataLoader(dataset, None, num_workers=2)
    ours.state_dict()
    for loader in ours, dataset, torch.utils.data.DataLoader(dataset, None, num_workers=2), ours, dataset:
        assert sorted(int(sample["__key__"]) for sample in loader) == list(range(20)), url
names = [open(f"/proc/self/task/{thread.id}/comm").read() for thread in psutil.Process().threads()]
assert not [name for name in names if name.startswith(("grpc", "event_engine"))]
"""


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl: apt-get install openssl")
def test_a_process_that_has_used_a_store_over_tls_can_fork_and_go_on(tmp_path):
    tls, certificate = clouds.certify(tmp_path)
    make_shards(tmp_path, [5] * 4)
    trust = dict.fromkeys(["SSL_CERT_FILE", "AWS_CA_BUNDLE", "REQUESTS_CA_BUNDLE"], str(certificate))
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(clouds.running(scheme, tls)) for scheme in clouds.CLOUDS]
        for server in servers:
            upload(server, tmp_path)
        places = json.dumps([[server.url, server.options] for server in servers])
        subprocess.run([sys.executable, "-c", TOUCH_AND_FORK, places], env=os.environ | trust, check=True, timeout=100)
