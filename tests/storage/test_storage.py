"""Reading from servers: ranges, faults, bounds, secrets and clean-up."""

import base64
import gc
import gzip
import importlib
import json
import logging
import multiprocessing
import os
import pickle
import random
import shutil
import subprocess
import sys
import threading
import time
import traceback

import psutil
import pytest
import servers

import fastshard
from fastshard.storage import download, http, retry
from fastshard.storage.store import Store, beside, has_ranges
from fastshard.storage.urls import expand_urls

MIB = 1 << 20
DATA = random.Random(0).randbytes(5 * MIB + 123)


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    for name, value in {"RETRY_SECONDS": 2, "UNREACHABLE_SECONDS": 0.05, "FIRST_PAUSE": 0.001}.items():
        monkeypatch.setattr(retry, name, value)


def drain(stream):
    with stream:
        return b"".join(iter(lambda: stream.read(700_000), b""))


def put(server, data=DATA, name="a.tar"):
    (server.root / name).parent.mkdir(exist_ok=True)
    (server.root / name).write_bytes(data)
    return f"{server.url}/{name}"


def until(condition):
    while not condition():  # the test's deadline ends this
        time.sleep(0.005)


def fetched(server):
    return sum(request.sent for request in server.requests())


def our_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith(("fastshard-part", "fastshard-str"))]


@pytest.fixture(params=["path", "nginx", "no ranges", "chunked", "s3", "memory"])
def place(request, tmp_path):
    """A store, and a function that puts data there and returns its URL."""
    if request.param == "path":
        return Store(), lambda data: ((tmp_path / "a b").write_bytes(data), str(tmp_path / "a b"))[1]
    if request.param == "s3":
        s3 = request.getfixturevalue("s3")
        url = f"{s3.bucket}/a b"
        return Store({**s3.options, "headers": {"A": "b"}}), lambda data: (s3.fs.pipe(url, data), url)[1]
    if request.param == "memory":
        files = pytest.importorskip("fsspec").filesystem("memory")
        return Store(), lambda data: (files.pipe("/a b", data), "memory://a b")[1]
    server = request.getfixturevalue("nginx" if request.param == "nginx" else "faulty")
    server.always = {"ranges": False, "chunked": request.param == "chunked"}
    return Store(), lambda data: put(server, data, "a b")


def test_every_place_gives_the_same_bytes(place, request):
    store, store_data = place
    url = store_data(DATA)
    size = None if request.node.callspec.id == "chunked" else len(DATA)
    stream = store.open_shard(url)
    assert stream.size == store.size(url) == size
    assert drain(stream) == DATA
    for start, stop in [
        (0, 1),
        (5, 5),
        (77, 3 * MIB),
        (4 * MIB, None),
        (5 * MIB, 9 * MIB),
        (len(DATA), None),
        (9 * MIB, None),
    ]:
        assert store.read(url, start, stop) == drain(store.open_shard(url, start, stop)) == DATA[start:stop]
    with fastshard.gopen(url, storage_options=store.storage_options) as file:
        assert file.read(3 * MIB + 1) == DATA[: 3 * MIB + 1] and file.read() == DATA[3 * MIB + 1 :]
    packed = gzip.compress(DATA, 1)
    assert drain(store.open_shard(store_data(packed), ahead=4 * MIB)) == DATA and store.read(url) == packed
    assert drain(store.open_shard(store_data(b""))) == store.read(url) == b""
    with pytest.raises(FileNotFoundError):
        drain(store.open_shard(url + "-missing"))


def test_each_byte_is_fetched_once_and_within_the_bound(nginx):
    url = put(nginx, DATA * 6)
    stream = Store().open_shard(url, ahead=8 * MIB)
    until(lambda: fetched(nginx))
    time.sleep(0.1)
    assert fetched(nginx) <= 2 * MIB
    read = 0
    while piece := stream.read(MIB):
        read += len(piece)
        time.sleep(0.005)
        assert fetched(nginx) <= read + 8 * MIB
    assert fetched(nginx) == read == 6 * len(DATA)
    nginx.forget()
    assert len(drain(Store().open_shard(url, 1000, 7 * MIB))) == fetched(nginx) == 7 * MIB - 1000


def test_parts_are_fetched_at_once(faulty):
    together = threading.Barrier(4, timeout=30)
    faulty.script = [{}] + [{"before": together.wait}] * 4
    assert drain(Store().open_shard(put(faulty))) == DATA and not together.broken


def test_unread_streams_do_not_hold_the_connections(nginx, monkeypatch):
    monkeypatch.setattr(download, "CONNECTIONS", 2)
    url = put(nginx, DATA * 3)
    streams = [Store().open_shard(url, ahead=4 * MIB) for _ in range(6)]
    heads = [bytes(stream.read(10)) for stream in streams]
    assert all(head + drain(stream) == DATA * 3 for head, stream in zip(heads, reversed(streams)))


@pytest.mark.parametrize("always", [{}, {"ranges": False}, {"ranges": False, "chunked": True}])
@pytest.mark.parametrize(
    "fault",
    [{"drop": -1}, {"drop": 0}, {"drop": 300_001}, {"stall": -1}, {"stall": 5000}, {"status": 503}, {"status": 429}],
    ids=str,
)
def test_faults_are_survived(faulty, fault, always, monkeypatch):
    monkeypatch.setattr(http, "STALL_SECONDS", 0.1 if "stall" in fault else 30)
    monkeypatch.setattr(retry, "RETRY_SECONDS", 60)
    faulty.always, faulty.script = always, [always | fault, always | fault, always, always | fault]
    assert drain(Store().open_shard(put(faulty))) == DATA


def test_progress_renews_patience_and_nothing_is_fetched_twice(faulty, monkeypatch):
    monkeypatch.setattr(retry, "RETRY_SECONDS", 1e-9)
    faulty.always = {"drop": 400_000}
    assert drain(Store().open_shard(put(faulty))) == DATA and fetched(faulty) == len(DATA)


def test_retry_after_is_obeyed(faulty, monkeypatch):
    pauses = []
    monkeypatch.setattr(retry, "RETRY_SECONDS", 60)
    monkeypatch.setattr(retry.Cancel, "sleep", lambda self, seconds: pauses.append(seconds))
    faulty.script = [{"status": 429, "headers": {"Retry-After": "7"}}]
    assert Store().read(put(faulty), 0, 9) == DATA[:9] and pauses == [7]


def test_an_error_comes_after_the_good_bytes(faulty, monkeypatch):
    monkeypatch.setattr(retry, "RETRY_SECONDS", 0.05)
    faulty.script, faulty.always = [{"drop": 1000}], {"status": 500}
    with Store().open_shard(put(faulty)) as stream:
        assert stream.read(MIB) == DATA[:1000]
        for _ in range(2):
            with pytest.raises(OSError, match=r"500.*gave up"):
                stream.read(1)


@pytest.mark.parametrize("header", ["ETag", "weak", "Last-Modified", "size"])
@pytest.mark.parametrize("first", [{}, {"drop": 10}, {"drop": 10, "ranges": False}])
def test_a_changed_object_is_noticed(faulty, header, first):
    def says(version):
        said = {"ETag": {"ETag": f'"{version}"'}, "weak": {"ETag": f'W/"{version}"'}}
        return {"headers": {"ETag": None} | said.get(header, {header: version})}

    url = put(faulty)
    (faulty.root / "longer").write_bytes(DATA + b"x" * (header == "size"))
    swap = {"before": lambda: os.replace(faulty.root / "longer", faulty.root / "a.tar")}
    faulty.script, faulty.always = [first | says("1"), swap | says("2")], says("2")
    with pytest.raises(OSError, match="changed while"):
        drain(Store().open_shard(url))


def test_a_changed_s3_object_is_noticed(s3):
    s3.fs.pipe(url := f"{s3.bucket}/a.tar", DATA)
    stream = Store(s3.options).open_shard(url)
    assert stream.size == len(DATA)
    s3.fs.pipe(url, DATA[::-1])
    with pytest.raises(OSError, match="changed while"):
        drain(stream)


def test_a_cut_body_without_a_version_is_not_spliced(faulty):
    faulty.script = [{"ranges": False, "chunked": True, "drop": 2 * MIB, "headers": {"ETag": None}}]
    with pytest.raises(OSError, match="continue safely"):
        drain(Store().open_shard(put(faulty)))


@pytest.mark.parametrize(
    ("fault", "kind", "text"),
    [
        ({"status": 401}, PermissionError, "401.*storage_options"),
        ({"status": 403}, PermissionError, "403"),
        ({"status": 404}, FileNotFoundError, "404"),
        ({"status": 302, "headers": {"Location": "/a.tar?sig=hunter2"}}, OSError, "circle"),
        ({"status": 302, "headers": {"Location": "file:///a.tar"}}, OSError, "away from HTTP"),
        ({"drop": -1}, OSError, "gave up"),
        ({"stall": 10, "ranges": False}, OSError, "gave up"),
        (None, OSError, "refused"),
    ],
)
def test_errors_say_why_and_keep_secrets(faulty, fault, kind, text, caplog, monkeypatch):
    monkeypatch.setattr(retry, "RETRY_SECONDS", 0.05)
    monkeypatch.setattr(http, "STALL_SECONDS", 0.05 if "stall" in (fault or {}) else 30)
    caplog.set_level(logging.DEBUG)
    put(faulty)
    faulty.always, secret = fault, "hunter2"
    store = Store({"headers": {"X-Key": secret}})
    url = f"http://me:{secret}@127.0.0.1:{faulty.server_port if fault else servers.free_port()}/a.tar?sig={secret}"
    with pytest.raises(kind, match=text) as caught:
        drain(store.open_shard(url))
    error, shown = caught.value, caplog.text + repr(store) + "".join(traceback.format_exception(caught.value))
    while error is not None:
        shown += repr(pickle.loads(pickle.dumps(error)))
        error = error.__cause__ or error.__context__
    assert secret not in shown
    assert kind is OSError or len(faulty.requests()) == 1


def test_credentials_reach_their_own_host_only(faulty, tmp_path):
    url = put(faulty)
    faulty.always = {"auth": "Basic " + base64.b64encode(b"me:p@ss").decode()}
    assert drain(Store().open_shard(url.replace("//", "//me:p%40ss@"))) == DATA
    store = Store({"headers": {"Authorization": "Bearer x", "X-Key": "y"}})
    faulty.script, faulty.always = [{"status": 307, "headers": {"Location": "a.tar"}}], {"auth": "Bearer x"}
    assert drain(store.open_shard(f"{faulty.url}/moved")) == DATA
    with servers.run_faulty(tmp_path) as other:
        faulty.always, other.script = {"status": 302, "headers": {"Location": put(other)}}, [{}, {"status": 403}]
        faulty.log.clear()
        assert drain(store.open_shard(url)) == DATA
        assert not any(sent["Authorization"] or sent["X-Key"] for sent in other.headers)
        assert len(faulty.requests()) == 2  # once, and again when the address that it gave had expired


def test_proxy_variables(faulty, nginx, monkeypatch):
    url = put(nginx, b"direct")
    put(faulty, b"proxied")
    monkeypatch.setenv("http_proxy", faulty.url.replace("//", "//me:pw@"))
    assert Store().read(url) == b"proxied" and faulty.headers[0]["Proxy-Authorization"]
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    assert Store().read(url) == b"direct"


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl: apt-get install openssl")
def test_https_checks_the_certificate(faulty, tmp_path):
    context, certificate = servers.clouds.certify(tmp_path)
    faulty.finish_request = lambda plain, peer: serve(context.wrap_socket(plain, server_side=True), peer)
    faulty.handle_error = lambda *details: None

    def serve(secured, peer):
        with secured:
            faulty.RequestHandlerClass(secured, peer, faulty)

    url = put(faulty).replace("http", "https")
    with pytest.raises(OSError, match="SSL_CERT_FILE"):
        Store().read(url)
    faulty.script = [{"drop": 100_000}]
    assert run(f"fastshard.gopen({url!r}).read()", env=os.environ | {"SSL_CERT_FILE": str(certificate)}) == DATA


def run(expression, **options):
    code = f"import sys, fastshard; sys.stdin = None; sys.stdout.buffer.write({expression})"
    return subprocess.run(
        [sys.executable, "-c", code], check=True, stdout=subprocess.PIPE, timeout=60, **options
    ).stdout


def test_content_encoding_is_not_undone_twice(faulty):
    url = put(faulty, packed := gzip.compress(DATA, 1))
    faulty.always = {"headers": {"Content-Encoding": "gzip"}}
    assert Store().read(url) == packed and drain(Store().open_shard(url)) == DATA


def test_the_size_of_a_url_that_refuses_head(faulty):
    faulty.script = [{"status": 403}]
    assert Store().size(put(faulty)) == len(DATA) and fetched(faulty) == 1


@pytest.mark.parametrize(
    "fault", [{}, {"stall": -1}, {"stall": 10}, {"status": 503, "headers": {"Retry-After": "999"}}]
)
@pytest.mark.parametrize("collected", [False, True])
def test_closing_leaves_nothing(faulty, fault, collected, monkeypatch):
    monkeypatch.setattr(retry, "RETRY_SECONDS", 999)
    monkeypatch.setattr(http, "STALL_SECONDS", 999)
    faulty.script, faulty.always = [{}], fault
    stream = Store().open_shard(put(faulty))
    stream.read(1)
    until(lambda: len(faulty.requests()) > 3)
    if not collected:
        stream.close()
        stream.close()
    del stream
    gc.collect(0)
    until(lambda: not our_threads())
    assert not [c for c in psutil.Process().net_connections() if c.raddr and c.raddr.port == faulty.server_port]


def test_fifos_commands_and_standard_input(tmp_path):
    os.mkfifo(fifo := tmp_path / "fifo")
    for url in (str(fifo), "pipe:sleep 999"):
        with Store().open_shard(url) as stream:
            assert stream.size is None and Store().size(url) is None
    until(lambda: not our_threads())
    stream = Store().open_shard(str(fifo))
    threading.Thread(target=fifo.write_bytes, args=(gzip.compress(DATA, 1),)).start()
    assert drain(stream) == DATA
    with pytest.raises(OSError, match="status 3"):
        drain(Store().open_shard("pipe:echo data | gzip; exit 3"))
    both = "(file := fastshard.gopen('-')).raw.read(2) + __import__('fastshard.storage.store').storage.store.Store()"
    assert run(both + ".open_shard('-').read(9)", input=b"abcd") == b"abcd"


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_has_its_own_connections(place):
    store, store_data = place
    stream = store.open_shard(url := store_data(DATA), ahead=4 * MIB)
    head = bytes(stream.read(10))

    def child():
        stream.close()
        assert drain(pickle.loads(pickle.dumps(store)).open_shard(url)) == DATA

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(60)
    assert process.exitcode == 0 and head + drain(stream) == DATA


def test_neighbours(monkeypatch):
    monkeypatch.setitem(fastshard.gopen_schemes, "mine", open)
    assert beside("a.tar", "n.json") == "n.json" and beside("/d/a?.tar", suffix=".x") == "/d/a?.tar.x"
    assert beside("s3://b/d/a.tar", "n 1.json") == "s3://b/d/n 1.json"
    assert beside("https://h/d/a.tar?download=true", suffix=".x") == "https://h/d/a.tar.x?download=true"
    assert beside("https://h/a.tar?sig=a/b", "n.json") is None
    for url in ("-", "pipe:cat a.tar", "mine://a.tar"):
        assert not has_ranges(url) and beside(url, "n.json") is None


def test_globs_and_folders_in_a_bucket(s3):
    names = [f"{s3.bucket}/d/{name}" for name in ("a.tar", "a.tar.fsidx", "b.tar.zst", "odd", "sub/c.tar")]
    s3.fs.pipe(dict.fromkeys(names, b"x"))
    for pattern in ("d", "d/", "d/*.tar*", "d/{a,b}*"):
        assert expand_urls(f"{s3.bucket}/{pattern}", s3.options) == [names[0], names[2]]
    assert expand_urls(f"{s3.bucket}/**/*.tar", s3.options) == [names[0], names[4]]
    assert expand_urls(names[3], s3.options) == [names[3]]
    for pattern in ("e/", "d/z*"):
        with pytest.raises(FileNotFoundError, match="no shard"):
            expand_urls(f"{s3.bucket}/{pattern}", s3.options)


def test_s3_refusals_and_missing_packages(s3, faulty, monkeypatch):
    faulty.always = {"status": 403}
    with pytest.raises(PermissionError, match="storage_options"):
        Store(s3.options | {"endpoint_url": faulty.url}).read("s3://bucket/a.tar")
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    monkeypatch.delitem(importlib.import_module("fsspec.registry")._registry, "gs", raising=False)
    with pytest.raises(ImportError, match="pip install gcsfs"):
        Store({"endpoint_url": faulty.url, "token": "anon"}).read("gs://bucket/a.tar")


@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("datasets/o/n/a b.tar", "datasets/o/n/resolve/main/a b.tar"),
        ("o/n@v1/d/a.tar", "o/n/resolve/v1/d/a.tar"),
        ("datasets/o/n@refs/pr/3/a.tar", "datasets/o/n/resolve/refs/pr/3/a.tar"),
        ("spaces/o/n@a%2Fb/a.tar", "spaces/o/n/resolve/a/b/a.tar"),
        ("buckets/o/n/a.tar", "buckets/o/n/resolve/a.tar"),
    ],
)
def test_the_hub_is_read_over_http_at_the_addresses_of_its_own_client(faulty, name, path):
    hub = pytest.importorskip("huggingface_hub")
    (faulty.root / path).parent.mkdir(parents=True)
    put(faulty, b"data", path)
    faulty.always, options = {"auth": "Bearer dummy"}, {"endpoint": faulty.url, "token": "dummy"}
    assert Store(options).read(f"hf://{name}") == b"data"
    if name.startswith("buckets/") and not hasattr(hub.HfApi, "create_bucket"):
        pytest.skip("this huggingface_hub knows no buckets")
    theirs = hub.HfFileSystem(**options, skip_instance_cache=True)
    theirs._repo_and_revision_exist = theirs._bucket_exists = lambda *asked: (True, None)
    theirs.isdir = lambda path: False
    assert [faulty.url + request.path for request in faulty.requests()] == [theirs.url(name)]


def test_a_remote_listing_names_nothing_local(faulty):
    def listed(description):
        return expand_urls(put(faulty, json.dumps(description).encode(), "d/set.json") + "?sig=a/b")

    shards = listed({"shardlist": [{"url": "a.tar", "nsamples": 7}, {"url": "-"}]})
    assert shards == [f"{faulty.url}/d/a.tar", f"{faulty.url}/d/-"] and shards.listed[shards[0]].samples == 7
    for url in ("/a.tar", "file:///a.tar", "pipe:true", "local:///a.tar"):
        for bad in ({"shardlist": [{"url": url}]}, {"base": url, "shardlist": [{"url": "a"}]}, {"source_url": url}):
            with pytest.raises(ValueError, match="wids file names"):
                listed(bad)


def test_a_remote_wids_file_cannot_direct_headers_to_another_host(faulty):
    url, options = f"{faulty.url}/list.json", {"headers": {"Authorization": "secret"}}
    other = faulty.url.replace("127.0.0.1", "localhost")  # the same server, under another name
    for description in ({"source_url": f"{other}/list.json"}, {"shardlist": [{"url": f"{other}/a.tar"}]}):
        (faulty.root / "list.json").write_text(json.dumps(description))
        with pytest.raises(ValueError, match="on another host"):
            expand_urls(url, options)
    assert expand_urls(url) == expand_urls(faulty.root / "list.json", options) == [f"{other}/a.tar"]


def test_a_cached_shard_is_checked_also_where_head_is_refused(faulty, tmp_path):
    store, url = Store(cache_dir=tmp_path), f"{faulty.url}/a.tar"
    for content in (b"old" * 100, b"newer" * 100):
        (faulty.root / "a.tar").write_bytes(content)
        faulty.script = [{"status": 403}] * content.startswith(b"new")
        with store.open_raw(url) as file:
            assert file.read() == content
