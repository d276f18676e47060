"""Faults of disks, for as long as a block runs."""

import errno
import math
import os
from contextlib import contextmanager
from pathlib import Path

import pytest

needs_file_limits = pytest.mark.skipif(os.name != "posix", reason="needs RLIMIT_FSIZE")


@contextmanager
def full_disk(size=8000):
    """No file of this process can grow past `size` bytes. Python ignores the signal for that."""
    import resource

    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@contextmanager
def held_open(method, times=math.inf):
    """A method of `Path` fails that many times, as on Windows while a program has the file."""
    original = getattr(Path, method)
    failures = 0

    def refuse(path, *arguments, **keywords):
        nonlocal failures
        if failures < times:
            failures += 1
            raise PermissionError(errno.EACCES, "Access is denied", str(path))
        return original(path, *arguments, **keywords)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Path, method, refuse)
        yield
