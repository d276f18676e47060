"""A recording loses neither itself nor the one that it replaces."""

import subprocess
import sys
from pathlib import Path

import pytest

import maskrl
from tests.disks import full_disk, held_open, needs_file_limits
from tests.toys import Pick


def record(folder, episodes, **keywords):
    maskrl.record("random", Pick, folder, episodes=episodes, overwrite=True, **keywords)


def names_in(folder):
    return [path.name for path in folder.iterdir()]


@needs_file_limits
def test_a_full_disk_is_named_and_keeps_the_earlier_recording(tmp_path):
    record(tmp_path, 3)
    with full_disk(), pytest.raises(maskrl.DataError, match=r"Cannot write.*free space"):
        record(tmp_path, 1000)
    assert len(maskrl.read_dataset(tmp_path)) == 3 and names_in(tmp_path) == ["episodes.parquet"]


def test_a_target_that_is_held_for_a_moment_is_waited_for(tmp_path):
    with held_open("replace", times=2):
        record(tmp_path, 3)
    assert len(maskrl.read_dataset(tmp_path)) == 3


def test_episodes_that_cannot_be_moved_are_kept_for_good(tmp_path):
    record(tmp_path, 3)
    with held_open("replace"), pytest.raises(maskrl.DataError, match="still to be moved") as raised:
        record(tmp_path, 5)
    assert len(maskrl.read_dataset(tmp_path)) == 3
    record(tmp_path, 4)
    (kept,) = tmp_path.glob(".recording-*")
    assert str(kept) in str(raised.value)
    assert len(maskrl.read_dataset(kept / "episodes.parquet")) == 5


def test_what_a_killed_recording_left_is_removed_by_the_next(tmp_path):
    script = (
        "import maskrl, os, sys; from tests.toys import Pick; "
        "maskrl.record('random', Pick, sys.argv[1], callbacks=lambda episode: os._exit(9))"
    )
    killed = subprocess.run([sys.executable, "-c", script, tmp_path], cwd=Path(__file__).parents[2])
    assert killed.returncode == 9 and len(names_in(tmp_path)) == 1
    record(tmp_path, 3)
    assert names_in(tmp_path) == ["episodes.parquet"]


def test_a_recording_that_is_under_way_is_left_alone(tmp_path):
    record(
        tmp_path / "outer.parquet", 2, callbacks=lambda end: record(tmp_path / "inner.parquet", 1)
    )
    assert sorted(names_in(tmp_path)) == ["inner.parquet", "outer.parquet"]
    assert len(maskrl.read_dataset(tmp_path / "outer.parquet")) == 2
