"""Every command as a real process, with each kind of stdout and stderr, and with signals."""

import json
import os
import pty
import shlex
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import pytest

from gradwalk.tracer import load
from support import record_case
from support.processes import GRADWALK, run, script

KINDS = ("terminal", "pipe", "file", "closed")
# It raises before it imports torch, which makes a quick run with something to report.
TALKS = """
    import os, sys
    print("said", flush=True)
    os.system("echo child 2>/dev/null")
    raise KeyError("failed")
"""


@pytest.fixture(autouse=True)
def temporary(tmp_path, monkeypatch):
    """Nothing may stay in the temporary folder."""
    (folder := tmp_path / "tmp").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TMPDIR", str(folder))
    yield folder
    assert list(folder.glob("gradwalk*")) == []


class Stream:
    def __init__(self, kind, name):
        self.kind, self._name, self._data = kind, name, b""
        if kind in ("terminal", "pipe"):
            ours, self.theirs = pty.openpty() if kind == "terminal" else os.pipe()
            self._reader = threading.Thread(target=self._read, args=[ours])
            self._reader.start()
        else:
            self.theirs = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)

    def _read(self, ours):
        with suppress(OSError):  # A terminal's way of ending.
            while data := os.read(ours, 4096):
                self._data += data
        os.close(ours)

    def text(self):
        os.close(self.theirs)
        if self.kind in ("file", "closed"):
            return Path(self._name).read_text()
        self._reader.join()
        return self._data.decode().replace("\r\n", "\n")


def with_streams(words, out_kind, err_kind):
    out, err = Stream(out_kind, "out"), Stream(err_kind, "err")
    closing = " >&-" * (out_kind == "closed") + " 2>&-" * (err_kind == "closed")
    command = f"exec {shlex.join(GRADWALK)} {words}{closing}"
    streams = {"stdin": subprocess.DEVNULL, "stdout": out.theirs, "stderr": err.theirs}
    done = subprocess.run(command, shell=True, timeout=100, **streams)
    return done.returncode, out.text(), err.text()


# Each kind of stream on each side; the pair that a shell's `> file` makes is among them.
@pytest.mark.parametrize(
    "kinds", list(zip(KINDS, KINDS[2:] + KINDS[:2], strict=True)), ids="-".join
)
@pytest.mark.parametrize(
    ("words", "status", "in_out", "in_err"),
    [
        ("record s.py", 1, "said\nchild\n", "gradwalk: saved"),
        ("show s.py", 0, "said\nchild\ns.py: 0 steps", "KeyError"),
        ("show s.py --json", 0, '{"steps": 0', "said\nchild\n"),
        ("check s.py", 1, "said\nchild\n", "KeyError"),
        ("check s.py --json", 1, '{"findings": [{', "said\nchild\n"),
        ("diff run.gradwalk run.gradwalk", 0, "The runs agree", ""),
        ("export run.gradwalk -o pictures --format dot", 0, "", "gradwalk: wrote"),
        ("view s.py", 2, "", "gradwalk: there is no terminal"),
        ("demo", 0, "A course", ""),
    ],
)
def test_each_command_with_each_kind_of_stream(words, status, in_out, in_err, kinds):
    script(TALKS)
    record_case("where_softplus").save("run.gradwalk")
    got, out, err = with_streams(words, *kinds)
    assert got == status
    assert out.startswith(in_out) or kinds[0] == "closed"
    assert in_err in err or kinds[1] == "closed"
    assert "gradwalk: " not in out and "viz/cli" not in err
    if out and "--json" in words:
        json.loads(out)


def test_a_reader_that_has_gone_and_a_full_disk():
    record_case("where_softplus").save("run.gradwalk")
    reading, writing = os.pipe()
    os.close(reading)
    command = [*GRADWALK, "check", "run.gradwalk"]
    done = subprocess.run(command, stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (done.returncode, done.stderr) == (141, b"")
    with open("/dev/full", "w") as full:
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr) == (2, "gradwalk: [Errno 28] No space left on device\n")


def test_a_child_has_its_siblings_our_stdin_and_our_other_open_files():
    script("", "json.py")
    script("NAME = 'sibling'", "app/helper.py")
    source = (
        "import helper, os, sys\nraise OSError(helper.NAME, input() + open(sys.argv[1]).read())"
    )
    reading, writing = os.pipe()
    os.write(writing, b" piped")
    os.close(writing)
    words = ["show", script(source, "app/s.py"), "--json", "--", f"/dev/fd/{reading}"]
    done = run(*GRADWALK, *words, input="typed", pass_fds=[reading])
    os.close(reading)
    assert json.loads(done.stdout)["ending"]["message"] == "[Errno sibling] typed piped"


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("def", "s.py, line 1: SyntaxError"),
        (
            "import posix;posix._exit(3)",
            "s.py ended abruptly and left no recording: exit status 3",
        ),
    ],
)
def test_a_child_that_leaves_no_recording_gets_one_line(source, cause):
    done = run(*GRADWALK, "check", script(source))
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert cause in done.stderr


def started(*words):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    process = subprocess.Popen([*GRADWALK, *words], start_new_session=True, text=True, **pipes)
    return process, process.stdout.readline()


def test_the_script_gets_each_signal_once_whether_sent_to_us_or_to_the_group(temporary):
    source = """
        import signal
        seen = []
        def note(number, _):
            seen.append(number)
            print(number, flush=True)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
            signal.signal(number, note)
        print("ready", flush=True)
        input()
        raise KeyError(seen)
    """
    process, _ = started("show", script(source))
    assert [folder.stat().st_mode & 0o777 for folder in temporary.iterdir()] == [0o700]
    sent = [(os.kill, signal.SIGTERM), (os.kill, signal.SIGUSR1), (os.killpg, signal.SIGINT)]
    for send, number in sent:
        send(process.pid, number)
        assert int(process.stdout.readline()) == number
    time.sleep(0.5)  # For a second Ctrl-C, if one were passed on.
    out, _ = process.communicate("\n", timeout=100)
    assert process.returncode == 0
    assert f"KeyError: {[int(number) for _, number in sent]}" in out


def test_sigterm_to_a_command_ends_its_script_and_the_run_so_far_is_shown():
    source = "import torch\ntorch.ones(1)\nprint('ready', flush=True)\ninput()"
    process, _ = started("show", script(source))
    process.terminate()
    assert "s.py: 1 step" in process.stdout.read()
    process.communicate()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells a child of its parent's end")
def test_the_script_does_not_outlive_a_killed_command(temporary):
    process, _ = started("show", script("import time\nprint(flush=True)\ntime.sleep(200)"))
    process.kill()
    process.communicate(timeout=100)  # The pipes end only with the script.
    (left,) = temporary.iterdir()
    assert list(left.iterdir()) == []
    left.rmdir()


def test_record_keeps_a_recording_from_a_run_that_recorded_nothing():
    record_case("where_softplus").save("s.gradwalk")
    steps = len(load("s.gradwalk"))
    done = run(
        *GRADWALK, "record", script("import argparse\nargparse.ArgumentParser().error('no')")
    )
    assert (done.returncode, len(load("s.gradwalk"))) == (2, steps)
    assert done.stderr.endswith("gradwalk: kept the earlier recording in s.gradwalk\n")
