"""OpenMP's threads do not survive a fork, and a child that waits for them hangs.

That holds for PyTorch's ops as for the kernels. So in a forked child, calls run on one thread.
"""

import os
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import ParamSpec, TypeVar

import torch

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC, among the flags in /proc/self/stat.


def _was_forked_before_import() -> bool:
    """Whether Linux says that this process was forked, and has run no new program since."""
    stat = Path("/proc/self/stat")
    if not stat.exists():
        return False
    return bool(int(stat.read_bytes().rpartition(b")")[2].split()[6]) & _FORKED_WITHOUT_EXEC)


def _note_fork() -> None:
    global is_forked
    is_forked = True


is_forked = _was_forked_before_import()
os.register_at_fork(after_in_child=_note_fork)


def on_one_thread(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Makes a function run on one thread in a forked child, and then restore the thread count."""

    @wraps(function)
    def call(*arguments: _Arguments.args, **named: _Arguments.kwargs) -> _Result:
        threads = torch.get_num_threads() if is_forked else 1
        if threads == 1:
            return function(*arguments, **named)
        torch.set_num_threads(1)
        try:
            return function(*arguments, **named)
        finally:
            torch.set_num_threads(threads)

    return call
