"""The worker pool's promises: memory, descriptors, deaths and deadlines."""

import gc
import multiprocessing
import os
import signal
import subprocess
import threading
import time

import numpy as np
import psutil
import pytest
import torch
from itemlib import Items
from shardlib import run_script, script
from torch.utils import data

from fastshard import DataLoader, WorkerError
from fastshard.pool import pool


def image(index):
    return torch.full((3, 100, 100), float(index)), index


def slots(pid="self"):
    with open(f"/proc/{pid}/maps") as maps:
        return sum("memfd:fastshard" in line for line in maps)


def wait_until(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.fixture(autouse=True)
def clean_slate():
    gc.collect()


def test_batches_are_views_of_a_few_reused_slots():
    addresses, labels = set(), []
    for images, batch_labels in DataLoader(Items(2000, image), batch_size=4, num_workers=2):
        assert torch.equal(images[:, 0, 0, 0], batch_labels.float())
        addresses.add(images.data_ptr())
        labels.append(batch_labels)
        assert 0 < slots() <= 10
    assert len(addresses) <= 16
    assert torch.cat(labels).tolist() == list(range(2000))
    del images
    assert slots() == 0


@pytest.mark.parametrize("workers", [0, 2])
def test_any_view_keeps_its_batch(workers):
    views = [images[1, 0].numpy() for images, _ in DataLoader(Items(100, image), batch_size=2, num_workers=workers)]
    assert [view[5, 5] for view in views] == list(range(1, 100, 2))


def test_the_pool_shrinks_after_batches_were_kept():
    iterator = iter(DataLoader(Items(400, image), num_workers=1))
    kept = [next(iterator) for _ in range(100)]
    assert slots() >= 100
    del kept
    for _ in range(100):
        next(iterator)
    assert slots() <= 6


def test_a_batch_inherited_by_fork_is_not_overwritten():
    iterator = iter(DataLoader(Items(50, image), num_workers=1))
    holder = [next(iterator)[0]]
    other = DataLoader(Items(1, lambda _: holder[0].max()), num_workers=1, persistent_workers=True)
    assert list(other) == [0]
    holder.clear()
    assert sum(1 for _ in iterator) == 49
    assert list(other) == [0]


def test_a_dataset_may_reuse_its_buffer():
    class Reusing(data.IterableDataset):
        def __iter__(self):
            buffer = np.zeros(50_000)
            for index in range(20):
                buffer[:] = index
                yield buffer

    assert [int(item[0]) for item in list(DataLoader(Reusing(), batch_size=None, num_workers=1))] == list(range(20))


def test_5000_kept_batches_under_a_low_descriptor_limit(tmp_path):
    source = """
        import resource, torch, fastshard
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        def collate(indices):
            return torch.full((17_000,), indices[0], dtype=torch.int32), torch.tensor(indices)
        batches = list(fastshard.DataLoader(range(5000), num_workers=2, collate_fn=collate))
        print(all(big.min() == big.max() == small == i for i, (big, small) in enumerate(batches)), len(batches))
    """
    assert run_script(tmp_path, source).split() == ["True", "5000"]


@pytest.mark.parametrize("collate_fn", [None, lambda samples: data.default_collate(samples)])
def test_batches_do_not_use_dev_shm(collate_fn):
    def shm_bytes(pid):
        with open(f"/proc/{pid}/maps") as maps:
            spans = [line.split()[0].split("-") for line in maps if "/dev/shm" in line]
        return sum(int(end, 16) - int(start, 16) for start, end in spans)

    limit = shm_bytes("self") + (16 << 20)  # multiprocessing keeps the epoch counter in a small arena there
    loader = DataLoader(Items(1800, image), batch_size=600, num_workers=2, collate_fn=collate_fn)
    for images, labels in loader:
        assert images.nbytes > 64 << 20 and not images.is_shared()
        assert torch.equal(images[:, 2, 99, 99], labels.float())
        assert shm_bytes("self") < limit
        assert all(shm_bytes(child.pid) < limit for child in multiprocessing.active_children())


def test_batches_may_grow_a_hundredfold():
    batches = [list(range(size)) for size in (2, 2, 200, 1, 200, 2)]
    got = list(DataLoader(Items(200, image), batch_sampler=batches, num_workers=2))
    assert [images[:, 0, 0, 0].tolist() for images, _ in got] == batches


def test_huge_commands_and_replies_do_not_deadlock():
    batches = [[f"{start}-{i}" for i in range(100_000)] for start in range(5)]
    assert list(DataLoader(Items(0, str), batch_sampler=batches, num_workers=2)) == batches


def test_many_large_tensors_in_one_batch():
    for number, batch in enumerate(DataLoader(Items(900, image), batch_size=300, num_workers=1, collate_fn=list)):
        assert [int(tensor[0, 0, 0]) for tensor, _ in batch] == list(range(300 * number, 300 * number + 300))


def test_early_breaks_leak_nothing():
    loader = DataLoader(Items(100, image), batch_size=2, num_workers=2)
    process = psutil.Process()

    def usage():
        return process.num_fds(), slots(), len(multiprocessing.active_children()), threading.active_count()

    next(iter(loader))
    before = usage()
    for _ in range(50):
        for _ in loader:
            break
    del _
    assert wait_until(lambda: all(now <= then for now, then in zip(usage(), before)), 5)


def test_a_pool_lists_its_processes():
    workers = pool.Pool(multiprocessing.get_context("fork"), 2, lambda link: link.receive())
    processes = workers.processes
    assert [(process.name, process.is_alive()) for process in processes] == [(f"fastshard-{n}", True) for n in (0, 1)]
    workers.close()
    assert workers.processes == [] and wait_until(lambda: not any(p.is_alive() for p in processes), 10)


def test_32_workers():
    assert torch.cat(list(DataLoader(range(500), batch_size=3, num_workers=32))).tolist() == list(range(500))


def test_a_killed_worker_raises_even_while_another_is_awaited():
    loader = DataLoader(Items(4, lambda i: time.sleep(60 * i) or i), num_workers=2, persistent_workers=True)
    iterator = iter(loader)
    next(iterator)
    (victim,) = [child.pid for child in multiprocessing.active_children() if child.name == "fastshard-0"]
    os.kill(victim, signal.SIGKILL)
    with pytest.raises(WorkerError, match=rf"worker 0 \(pid {victim}\) was killed by signal SIGKILL"):
        next(iterator)
    assert next(iter(loader)) == 0
    del loader, iterator
    for child in multiprocessing.active_children():
        child.kill()
        child.join()


def test_a_worker_that_exits_raises():
    with pytest.raises(WorkerError, match="exited unexpectedly with code 3"):
        list(DataLoader(Items(2, lambda _: os._exit(3)), num_workers=1))


STUCK = """
    import ctypes, multiprocessing, sys, time, fastshard

    class Stuck:
        def __len__(self): return 9
        def __getitem__(self, index):
            while index == 2: ctypes.PyDLL(None).sleep(1000)  # holds the GIL, and unlike a busy loop no core
            return time.sleep(index * 100) or 0

    if __name__ == "__main__":
        loaders = [fastshard.DataLoader(Stuck(), num_workers=2, multiprocessing_context=sys.argv[1]) for _ in "ab"]
        iterators = [iter(loader) for loader in loaders]
        [next(iterator) for iterator in iterators]
        print(*[child.pid for child in multiprocessing.active_children()], flush=True)
        next(iterators[0])
"""


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_workers_die_with_their_parent(tmp_path, method):
    with subprocess.Popen([*script(tmp_path, STUCK), method], stdout=subprocess.PIPE) as parent:
        pids = [int(pid) for pid in parent.stdout.readline().split()]
        time.sleep(0 if method == "fork" else 2)  # lets the second workers finish importing torch
        parent.kill()
    assert len(pids) == 4
    assert wait_until(lambda: all(map(gone, pids)), 2 if method == "fork" else 20)


def test_ctrl_c_exits_with_one_traceback(tmp_path):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    source = "\n    import signal; signal.signal(signal.SIGINT, signal.default_int_handler)" + STUCK
    with subprocess.Popen([*script(tmp_path, source), "fork"], start_new_session=True, **pipes) as parent:
        pids = [int(pid) for pid in parent.stdout.readline().split()]
        os.killpg(parent.pid, signal.SIGINT)
        errors = parent.communicate(timeout=10)[1]
    assert errors.count("Traceback") == 1 and "KeyboardInterrupt" in errors
    assert all(map(gone, pids))


def test_workers_outlive_the_thread_that_started_them():
    iterators = []
    thread = threading.Thread(target=lambda: iterators.append(iter(DataLoader(range(20), num_workers=2))))
    thread.start()
    thread.join()
    assert torch.cat(list(iterators[0])).tolist() == list(range(20))


@pytest.mark.parametrize("method", ["forkserver", "spawn"])
def test_lambdas_and_shared_values_reach_fresh_workers(method):
    value = multiprocessing.get_context(method).Value("i", 1)
    dataset = Items(2, lambda index: image(index + value.value))
    loader = DataLoader(dataset, num_workers=1, multiprocessing_context=method, persistent_workers=True)
    assert [int(images.max()) for images, _ in loader] == [1, 2]
    value.value = 10
    assert [int(images.max()) for images, _ in loader] == [10, 11]


class NeedsTwo(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")
        self.lock = threading.Lock()


def throw(error):
    raise error


@pytest.mark.parametrize(
    ("make", "kind", "message"),
    [
        (lambda _: throw(NeedsTwo(1, 2)), NeedsTwo, "1 and 2"),
        (lambda _: open("/missing/file"), FileNotFoundError, "/missing/file"),  # noqa: SIM115
        (lambda _: throw(StopIteration()), RuntimeError, "StopIteration"),
        (lambda _: threading.Lock(), TypeError, "cannot pickle"),
    ],
)
def test_awkward_errors_arrive(make, kind, message):
    with pytest.raises(kind, match=message) as caught:
        list(DataLoader(Items(3, make), sampler=[2], batch_size=None, num_workers=1))
    assert "worker 0, at sample 2" in str(caught.value.__cause__)


def test_an_error_in_the_init_fn_arrives():
    with pytest.raises(ZeroDivisionError):
        list(DataLoader(range(4), num_workers=2, worker_init_fn=lambda worker: 1 / (worker - 1)))


def slow_at_one(index):
    time.sleep(1.0 if index == 1 else 0)
    return index


def test_a_timeout_raises():
    with pytest.raises(RuntimeError, match=r"timed out after 0\.2 seconds"):
        list(DataLoader(Items(2, slow_at_one), num_workers=1, timeout=0.2))


def test_a_stall_warns_once_with_the_stack_and_the_sample(monkeypatch):
    monkeypatch.setattr(pool, "STALL_SECONDS", 0.2)
    with pytest.warns(RuntimeWarning, match=r"(?s)worker 0.*current sample is 1 .*in slow_at_one") as caught:
        assert len(list(DataLoader(Items(2, slow_at_one), sampler=[1, 1], num_workers=1))) == 2
    assert len([warning for warning in caught if warning.category is RuntimeWarning]) == 1


def test_out_of_order_delivery_passes_a_held_worker():
    release = multiprocessing.Event()
    loader = DataLoader(Items(12, lambda i: i if i != 1 else release.wait(30) * i), num_workers=2, in_order=False)
    seen = []
    for index in loader:
        seen.append(int(index))
        assert loader.last_keys == [index]
        if len(seen) == 10:
            release.set()
    assert seen[10:] == [1, 3] and sorted(seen) == list(range(12))


def test_a_batch_that_the_dataset_keeps_is_not_the_users():
    class Refilling(data.IterableDataset):
        def __iter__(self):
            buffer = data.default_collate([torch.zeros(20_000)] * 2)
            return (buffer.fill_(value) for value in range(5))

    assert [int(batch.max()) for batch in list(DataLoader(Refilling(), None, num_workers=1))] == list(range(5))


def test_an_index_that_is_a_view_travels_without_its_tensor():
    loader = DataLoader(
        Items(0, lambda index: index.untyped_storage().nbytes()), sampler=torch.arange(9999), num_workers=1
    )
    assert next(iter(loader)) == 8


def test_persistent_workers_stay_in_step_after_an_unpicklable_index():
    indices = [0, threading.Lock(), 2]
    loader = DataLoader(range(3), sampler=indices, num_workers=1, persistent_workers=True, prefetch_factor=1)
    with pytest.raises(TypeError, match="pickle"):
        list(loader)
    indices[1] = 1
    assert list(loader) == [0, 1, 2]
