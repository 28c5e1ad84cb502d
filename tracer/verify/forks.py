"""Runs the script's code again in a forked copy of its process, which leaves nothing to undo."""

import ctypes
import gc
import logging
import os
import pickle
import random
import select
import signal
import socket
import sys
import threading
import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cache, partial
from typing import Any, Generic, NoReturn

import torch

from ..patches import Patch
from . import evidence, sandbox, scratch_files
from .hosts import Answer, Examined, Host
from .other_threads import activity, fork_while_they_rest
from .result import NoSafeWayError, UnverifiableError

_PID_BYTES = 4
_POLLS_A_SECOND = 4
_LONGEST_SECONDS = 120
_LONGEST_IDLE_SECONDS = 2

_forking = threading.local()
if sys.platform == "linux":
    # Handlers run in the order of their registration, so the script's own run confined.
    os.register_at_fork(after_in_child=lambda: vars(_forking).pop("prepare", bool)())


class Fork(Generic[Examined]):
    """A copy of the process that answers questions as `host` would have at this moment."""

    def __init__(self, host: Host[Examined], folder: Callable[[], str] | None = None) -> None:
        """`folder` is called in the copy, which may then write there, and run a compiler."""
        if devices := {device.type for device in host.devices} - {"cpu", "meta"}:
            raise NoSafeWayError(f"a copy of the process cannot use {min(devices)}")
        if not sandbox.is_available():
            raise NoSafeWayError("that takes Linux with libseccomp")
        self._parent = os.getpid()
        try:
            with ExitStack() as on_failure:
                self._socket, theirs = map(on_failure.enter_context, socket.socketpair())
                prepare = cache(partial(_prepare, theirs, random.getstate(), folder))
                _forking.prepare = prepare
                self._child = first_child = fork_while_they_rest()
                on_failure.pop_all()
        except OSError as error:
            raise NoSafeWayError(f"the process could not be copied ({error.strerror})") from None
        finally:
            vars(_forking).clear()
        if not self._child:
            _serve(host, theirs, prepare)
        theirs.close()
        self._socket.setblocking(True)
        self._is_busy = True
        try:
            self._wait(may_idle=False)
            number = self._socket.recv(_PID_BYTES)
        except BaseException:
            self.close()
            raise
        finally:
            with suppress(ChildProcessError):  # The script may reap all children itself.
                os.waitpid(first_child, 0)
        self._child, self._is_busy = int.from_bytes(number), False
        if not self._child:
            self.close()
            raise NoSafeWayError("the process could not be copied")

    def ask(self, question: Callable[[Examined], Answer], may_idle: bool = False) -> Answer:
        """Both the question and the answer are pickled."""
        try:
            message = pickle.dumps(question)
        except (pickle.PicklingError, AttributeError, RuntimeError, TypeError) as error:
            raise NoSafeWayError(f"a tensor cannot be sent to a fork: {error}") from None
        try:
            self._socket.sendall(message, socket.MSG_NOSIGNAL)
            self._is_busy = True
            self._wait(may_idle)
            self._is_busy = False
            with self._socket.makefile("rb") as stream:
                return _raise_if_error(pickle.load(stream))
        except _RaisedInForkError as error:
            problem = f"in a copy of the process that may not write or connect, it raised: {error}"
            raise NoSafeWayError(problem) from None
        except (ConnectionError, EOFError):
            raise NoSafeWayError(
                "it crashed a copy of the process, as a write to large shared memory does"
            ) from None

    def close(self) -> None:
        if os.getpid() == self._parent:
            # An idle copy ends with its socket. It may have died, and its number be another's now.
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)
                if self._is_busy:
                    os.kill(self._child, signal.SIGKILL)
        self._socket.close()

    def _wait(self, may_idle: bool) -> None:
        """A copy has none of the script's other threads, so it would wait for one for ever."""
        answer = select.poll()
        answer.register(self._socket, select.POLLIN)
        idle_polls, ticks = 0, 0
        for _ in range(_LONGEST_SECONDS * _POLLS_A_SECOND):
            if answer.poll(1000 // _POLLS_A_SECOND):
                return
            before, (is_asleep, ticks) = ticks, activity(str(self._child))
            idle_polls = idle_polls + 1 if is_asleep and ticks <= before + 1 else 0
            if idle_polls >= _LONGEST_IDLE_SECONDS * _POLLS_A_SECOND and not may_idle:
                raise NoSafeWayError("it waits, as for another thread or process")
        raise NoSafeWayError(f"a copy of the process took over {_LONGEST_SECONDS} s")


def in_a_further_fork(run: Callable[[], Answer]) -> Answer:
    """For use inside a `Fork`: each such run starts from the very same state."""
    reading, writing = os.pipe()
    if not (child := os.fork()):
        try:
            sandbox.die_with_parent()
            with open(writing, "wb") as stream:
                stream.write(_pickled_answer(run))
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading, "rb") as stream:
        answer = stream.read()
    os.waitpid(child, 0)
    return _raise_if_error(pickle.loads(answer))


class _RaisedInForkError(Exception):
    """The script's code raised, perhaps only because the fork is confined."""


def _raise_if_error(answer: Any) -> Any:
    if isinstance(answer, Exception):
        raise answer
    return answer


def _pickled_answer(run: Callable[[], Any]) -> bytes:
    try:
        return pickle.dumps(run())
    except UnverifiableError as error:
        return pickle.dumps(error)
    except BaseException as error:
        # The error itself may not pickle.
        return pickle.dumps(_RaisedInForkError(evidence.cause(error)))


def _serve(host: Host[Any], connection: socket.socket, prepare: Callable[[], None]) -> NoReturn:
    """Never returns into the script, and runs none of its exit handlers.

    `prepare` has run already. If it failed, it fails again here, and that is the answer.
    """
    try:
        # A grandchild serves, which `os.wait()` in the script neither sees nor waits for. There
        # is one thread by now, so the C library's fork is safe, and runs no Python handler again.
        if grandchild := ctypes.PyDLL(None).fork():
            connection.sendall(max(grandchild, 0).to_bytes(_PID_BYTES))
            os._exit(0)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        questions = connection.makefile("rb")
        while questions.peek():
            signal.alarm(2 * _LONGEST_SECONDS)  # In case the script is killed meanwhile.
            connection.sendall(
                _pickled_answer(lambda: prepare() or host.answer(pickle.load(questions)))
            )
            signal.alarm(0)
    finally:
        os._exit(0)


def _prepare(
    connection: socket.socket, random_state: Any, folder: Callable[[], str] | None
) -> None:
    connection.setblocking(True)
    random.setstate(random_state)  # A fork seeds it anew, so verdicts would differ between runs.
    gc.freeze()  # A collection would touch, and so copy, every page of the script's objects.
    sys.settrace(None)
    sys.setprofile(None)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    # Another thread may have held the lock of the old streams.
    sys.stdout = sys.stderr = open(os.devnull, "w", encoding="utf-8")  # noqa: SIM115
    try:
        sandbox.enter(connection.fileno(), writable := folder() if folder else None)
    except OSError as error:
        raise NoSafeWayError(f"this system cannot confine a process ({error})") from None
    scratch_files.install(writable)
    sys.breakpointhook = lambda *_, **__: None
    logging.disable()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)  # OpenMP would wait for workers that were not copied.
    Patch.HAS_CUDA.set(ExitStack(), lambda: False)
