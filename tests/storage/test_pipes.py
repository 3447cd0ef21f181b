"""`pipe:` commands, on real processes."""

import gc
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from fastshard.storage.pipes import Pipe

# Prints the process ids of a child, of one in another process group, and of the shell.
TREE = "pipe:sleep 100 & echo $!; timeout 100 sh -c 'echo $$; exec sleep 100' & echo $$; wait"


def python(code, **options):
    command = [sys.executable, "-c", f"import os, sys; from fastshard.storage.pipes import Pipe\n{code}"]
    return subprocess.run(command, capture_output=True, timeout=60, **options)


def wait_until_gone(numbers):
    for number in map(int, numbers):
        try:
            while psutil.Process(number).status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.01)
        except psutil.NoSuchProcess:
            pass


def test_reads_are_full_until_the_end():
    with Pipe("pipe:printf ab; sleep 0.05; printf cdefg") as pipe:
        assert [pipe.read(5), pipe.read(0), pipe.read(5), pipe.read(5)] == [b"abcde", b"", b"fg", b""]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("echo a; exit 3", "status 3"),
        ("(echo a; exit 4) | cat | cat # comment", "status 4"),
        ("echo a | (cat; exit 5)", "status 5"),
        ("echo a; kill -9 $$", "signal 9"),
    ],
)
@pytest.mark.parametrize("then", [Pipe.read, Pipe.close])
def test_a_failure_is_raised_after_the_data(command, message, then):
    with Pipe(f"pipe:{command}") as pipe:
        assert pipe.read(100) == b"a\n"
        with pytest.raises(OSError, match=message):
            then(pipe)


@pytest.mark.parametrize(
    "command",
    [
        "yes a | sed 1q",
        "(trap '' PIPE; yes a 2>/dev/null) | head -1",
        "false | cat && echo a",
        "echo a | false || echo a",
        "x=$(false | cat); echo a",
        "(false || true) | echo a",
    ],
)
def test_a_pipeline_that_works_raises_no_alarm(command):
    with Pipe(f"pipe:{command}") as pipe:
        assert pipe.read() == b"a\n"


@pytest.mark.parametrize("ending", ["pipe.close()", "del pipe", "pass", "os.kill(os.getpid(), 9)"])
def test_the_whole_tree_ends_quietly_with_its_reader(ending):
    noisy = f"pipe:{sys.executable} -c 'while True: print(1)' | cat"
    run = python(f"""
pipe = Pipe({noisy!r}); pipe.read(1); {ending.replace("os.kill(os.getpid(), 9)", "kept = pipe")}
pipe = Pipe({TREE!r})
print(*(int(pipe.readline()) for _ in range(3)), flush=True)
{ending}""")
    assert (len(run.stdout.split()), run.stderr) == (3, b"")
    wait_until_gone(run.stdout.split())


def test_a_forked_child_does_not_keep_the_command_alive():
    run = python(f"""
pipe = Pipe({TREE!r})
numbers = [int(pipe.readline()) for _ in range(3)]
if os.fork():
    os.kill(os.getpid(), 9)
import psutil, time
for number in numbers:
    try:
        while psutil.Process(number).status() != "zombie":
            time.sleep(0.01)
    except psutil.NoSuchProcess:
        pass
print("gone")""")
    assert run.stdout == b"gone\n"


def test_a_forked_child_neither_harms_nor_holds_its_parents_pipes():
    run = python("""
reader, writer = Pipe("pipe:seq 500000"), Pipe("pipe:cat", "wb")
if not os.fork():
    reader.close(); del writer; sys.exit()
os.wait()
wake, done = os.pipe()
if not os.fork():
    os.close(done); os.read(wake, 1); sys.exit()
writer.write(reader.read()[-7:]); writer.close()""")
    assert (run.returncode, run.stdout, run.stderr) == (0, b"500000\n", b"")


def test_another_thread_can_end_a_read():
    pipe = Pipe("pipe:echo a; sleep 100")
    assert pipe.read(2) == b"a\n"
    with ThreadPoolExecutor(1) as threads:
        reading = threads.submit(pipe.read, 1)
        time.sleep(0.05)
        pipe.close()
        with pytest.raises(OSError, match="was closed"):
            reading.result(30)


def test_the_command_cannot_take_our_input():
    assert python("print(Pipe('pipe:cat').read(), input())", input=b"mine").stdout == b"b'' mine\n"


@pytest.mark.parametrize("ending", ["pipe.abort()", "del pipe", "with pipe: 1 / 0", "os.kill(os.getpid(), 9)"])
def test_an_interrupted_writer_gives_no_end_of_input(ending):
    # run() returns only when all that hold its pipes have ended.
    assert python(f"pipe = Pipe('pipe:wc -c | cat', 'wb'); pipe.write(bytes(3 << 20))\n{ending}").stdout == b""


@pytest.mark.parametrize(("command", "message"), [("exit 7", "status 7"), ("true", "before it had read all")])
def test_a_command_that_stops_reading_fails_the_write(command, message):
    with pytest.raises(OSError, match=message), Pipe(f"pipe:{command}", "wb") as pipe:
        pipe.write(bytes(3 << 20))


def test_no_descriptor_or_child_is_left():
    gc.collect()
    descriptors, children = set(os.listdir("/proc/self/fd")), psutil.Process().children()
    with Pipe("pipe:yes") as early, Pipe("pipe:true") as whole, Pipe("pipe:cat", "wb"):
        assert (early.read(2), whole.read()) == (b"y\n", b"")
    assert set(os.listdir("/proc/self/fd")) <= descriptors and psutil.Process().children() == children


def test_webdatasets_arguments():
    with Pipe("echo $A; exit 3", mode="rb", shell=True, bufsize=8192, ignore_status=[141, 3], env={"A": "a"}) as pipe:
        assert pipe.read() == b"a\n"
    assert Pipe(["echo", "$A b"], mode="r", timeout=7200.0).read() == b"$A b\n"
    assert Pipe(["false"], ignore_errors=True).read() == b""
    with pytest.raises(OSError, match=r"--token \.\.\..*status 1"):
        Pipe(["false", "--token", "hunter2"], ignore_status=[141]).read()
    with pytest.raises(FileNotFoundError, match="no-such-program"):
        Pipe(["no-such-program"])


@pytest.mark.parametrize("has_setsid", [True, False])
def test_a_command_has_its_own_session_and_no_descriptor_of_ours(monkeypatch, has_setsid):
    def spawn(*arguments, setsid=False, real=os.posix_spawnp, **options):
        if setsid:
            raise NotImplementedError
        return real(*arguments, **options)

    if not has_setsid:
        monkeypatch.setattr(os, "posix_spawnp", spawn)
    with open(os.devnull) as file:
        os.set_inheritable(file.fileno(), True)
        with Pipe("pipe:echo $$; exec sleep 100") as pipe:
            command = psutil.Process(int(pipe.readline()))
            assert os.getsid(command.pid) == command.pid
            assert not os.path.exists(f"/proc/{command.pid}/fd/{file.fileno()}")


def test_a_fork_waits_for_nothing_of_ours():
    # One thread stops inside its fork, after our hook, as it does at another library's lock.
    code = """
import concurrent.futures.thread, logging, os, threading
inside, go = threading.Event(), threading.Event()
os.register_at_fork(before=lambda: threading.current_thread().name == "slow" and (inside.set(), go.wait()))
import fastshard.shards.counts, fastshard.storage.http, fastshard.storage.objects, fastshard.storage.pipes
fork = lambda: os.waitpid(os.fork() or os._exit(0), 0)
threading.Thread(target=fork, name="slow").start()
inside.wait(); fork(); go.set()"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)


def test_children_forked_at_any_moment_hold_no_pipe():
    run = python("""
import threading, time
sys.setswitchinterval(1e-5)
wake, done = os.pipe()
def use():
    for _ in range(40):
        assert Pipe("pipe:echo a").read() == b"a\\n"
        with Pipe("pipe:cat >/dev/null", "wb") as pipe:
            pipe.write(b"a")
threads = [threading.Thread(target=use) for _ in range(3)]
for thread in threads:
    thread.start()
for _ in range(200):
    if not os.fork():
        os.close(done); os.read(wake, 1); os._exit(0)
    time.sleep(0.001)
for thread in threads:
    thread.join()
print("ended")""")
    assert run.stdout == b"ended\n" and b"Traceback" not in run.stderr
