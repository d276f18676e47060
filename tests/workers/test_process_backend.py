import functools
import multiprocessing
import os
import pickle
import threading
import time

import pytest

from maskrl.workers.process_backend import ProcessHandle


@pytest.mark.spawn
@pytest.mark.skipif(os.name != "posix", reason="needs waitpid")
@pytest.mark.parametrize("is_trainer_slow", [False, True])
def test_a_stopped_worker_is_gone_and_has_an_exit_code_whichever_thread_reaps_it(
    is_trainer_slow, monkeypatch
):
    """One thread is held up between reaping the process and noting that, as on a busy machine."""
    waitpid = os.waitpid
    trainer_thread = threading.current_thread()
    is_reaped = threading.Event()

    def held_up(pid, flags):
        if (threading.current_thread() is trainer_thread) != is_trainer_slow:
            is_reaped.wait(0.3)  # So that the slow thread comes first, if it may.
            return waitpid(pid, flags)
        result = waitpid(pid, flags)
        if result[0] == pid:
            is_reaped.set()
            time.sleep(0.3)
        return result

    known = set(multiprocessing.active_children())
    handle = ProcessHandle(0)
    reply = handle.submit(pickle.dumps(functools.partial(time.sleep, 100)))
    while handle.status() is None and not reply.done():
        time.sleep(0.01)

    with monkeypatch.context() as patch:
        patch.setattr(os, "waitpid", held_up)
        handle.wait_or_kill(0)
        assert set(multiprocessing.active_children()) <= known
        assert str(reply.exception(30)) == "exit code -9"
