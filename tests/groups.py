"""Runs a function on each rank of a real gloo group on loopback."""

import multiprocessing
import os
import socket
import sys
import time
import traceback

import torch
import torch.distributed as dist


def in_lockstep(loader):
    """Iterates as a training loop does, with a collective in each step."""
    for batch in loader:
        dist.all_reduce(torch.ones(1))
        yield batch


def from_rank_0(value):
    dist.broadcast_object_list(box := [value])
    return box[0]


def _rank_main(work, rank, world, port, results):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    try:
        torch.set_num_threads(1)
        dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=world)
        results.send((True, work(rank)))
    except BaseException:
        results.send((False, traceback.format_exc()))


def on_ranks(work, world=2, seconds=100):
    """Each rank's result. It fails as soon as one rank does, or when the time is up."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    fork, deadline = multiprocessing.get_context("fork"), time.monotonic() + seconds
    pipes = [fork.Pipe(duplex=False) for _ in range(world)]
    ranks = [fork.Process(target=_rank_main, args=(work, n, world, port, pipes[n][1])) for n in range(world)]
    waiting, results = {pipe[0]: rank for rank, pipe in enumerate(pipes)}, {}
    try:
        for process in ranks:
            process.start()
        while waiting:
            ready = multiprocessing.connection.wait(waiting, max(0, deadline - time.monotonic()))
            assert ready, f"ranks {list(waiting.values())} hang"
            fine, results[waiting[ready[0]]] = ready[0].recv()
            assert fine, results[waiting[ready[0]]]
            del waiting[ready[0]]
    finally:
        for process in ranks:
            process.kill()
            process.join()
    return [results[rank] for rank in range(world)]
