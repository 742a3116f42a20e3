"""The modes and the lock that a call runs under, made safe against a Ctrl-C and a fork."""

import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch

from pft3a_fast.utils.torch_private import get_private

# What torch's own context managers call. With no Python frame, a Ctrl-C cannot keep them from being undone.
# Leaving inference mode turns gradients on, and its end restores them.
inference_mode = get_private("torch._C._InferenceMode")
set_grad_enabled = get_private("torch._C._set_grad_enabled")

_locks: weakref.WeakSet[threading.RLock] = weakref.WeakSet()
_locks_lock = threading.RLock()
_held_locks: list[threading.RLock] = []


def run_single_threaded[Result](work: Callable[..., Result], *args: Any) -> Result:
    """Run `work`, which the bare model would not do, on one thread: a thread that has used OpenMP hangs after a fork.

    Only the main thread forks workers, and threads that start meanwhile would inherit the setting.
    """
    thread_count = torch.get_num_threads()
    if thread_count == 1 or threading.current_thread() is not threading.main_thread():
        return work(*args)
    try:
        torch.set_num_threads(1)
        return work(*args)
    finally:
        torch.set_num_threads(thread_count)


def create_fork_safe_lock() -> threading.RLock:
    """Return a lock that a fork waits for. The child would otherwise inherit it locked, with half an update."""
    lock = threading.RLock()
    with _locks_lock:
        _locks.add(lock)
    return lock


def run_locked[Result](lock: threading.RLock, function: Callable[..., Result], *args: Any) -> Result:
    """Return `function(*args)`, called under `lock`.

    A KeyboardInterrupt can follow any call, so the first call in the `try` block acquires, and the first in its
    `finally` block releases. `with lock` would leak it on Python 3.14, which checks for signals after `__enter__`.
    """
    try:
        lock.acquire()
        return function(*args)
    finally:
        try:  # noqa: SIM105
            lock.release()
        except RuntimeError:  # the wait for the lock was interrupted
            pass


def _acquire_all_locks() -> None:
    with _locks_lock:
        locks = list(_locks)
    for lock in (*locks, _locks_lock):
        lock.acquire()
        _held_locks.append(lock)


def _release_all_locks() -> None:
    for lock in [_held_locks.pop() for _ in range(len(_held_locks))]:
        lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_acquire_all_locks, after_in_parent=_release_all_locks, after_in_child=_release_all_locks
    )
