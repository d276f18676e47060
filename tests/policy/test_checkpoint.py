import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import maskrl
from maskrl import files
from tests.disks import full_disk, held_open, needs_file_limits
from tests.toys import Pick, observations, same_weights, trainer


@pytest.fixture
def saved(tmp_path):
    trainer(Pick).policy.save(tmp_path / "policy")
    return tmp_path / "policy"


def test_statistics_are_saved_with_the_policy(tmp_path):
    folder = tmp_path / "mes modèles" / "été 1"
    ppo = trainer(lambda: Pick(offset=1000), out=folder, lr=0.01).learn(3000)
    batch, _ = observations(Pick(offset=1000), 20)
    loaded = maskrl.load(str(folder))
    np.testing.assert_array_equal(loaded.probs(batch), ppo.policy.probs(batch))
    np.testing.assert_array_equal(loaded.value(batch), ppo.policy.value(batch))
    assert maskrl.evaluate(loaded, Pick(offset=1000), episodes=20).mean_return == 5


def test_saving_again_replaces_the_policy_and_nothing_else(saved):
    (saved / "notes.txt").write_text("mine")
    other = trainer(Pick, seed=1).policy
    other.save(saved)
    assert same_weights(maskrl.load(saved), other)
    assert sorted(path.suffix for path in saved.iterdir()) == [".json", ".safetensors", ".txt"]
    document = json.loads((saved / "policy.json").read_text(), parse_constant=pytest.fail)
    assert document["format"] == 1


def test_another_programs_file_is_not_replaced(tmp_path):
    (tmp_path / "policy.json").write_text('{"Version": "2012-10-17"}')
    with pytest.raises(maskrl.CheckpointError, match="not written by maskrl"):
        trainer(Pick).policy.save(tmp_path)


def test_the_folder_loads_at_every_line_of_a_save(saved):
    """What is on disk before each line that a save runs is what a kill there would leave."""
    old, new = maskrl.load(saved), trainer(Pick, seed=1).policy
    states = {}

    def look(frame, event, arg):
        if not frame.f_code.co_filename.endswith(("checkpoint.py", "files.py")):
            return None
        paths = sorted(set(saved.iterdir()) - {saved / ".save.lock"})  # Windows would refuse it.
        contents = tuple((path.name, path.read_bytes()) for path in paths)
        states[contents] = None
        return look

    previous = sys.gettrace()
    sys.settrace(look)
    try:
        new.save(saved)
    finally:
        sys.settrace(previous)

    is_new = []
    for index, contents in enumerate(states):
        (folder := saved.with_name(str(index))).mkdir()
        for name, content in contents:
            (folder / name).write_bytes(content)
        loaded = maskrl.load(folder)
        is_new.append(same_weights(loaded, new))
        assert is_new[-1] or same_weights(loaded, old)
        new.save(folder)
        assert len(list(folder.iterdir())) == 2
    assert len(is_new) >= 6 and is_new == sorted(is_new) and not is_new[0] and is_new[-1]


def test_saves_at_the_same_moment_leave_one_of_them_whole(tmp_path):
    policies = [trainer(Pick, seed=seed).policy for seed in range(3)]
    together = threading.Barrier(3)

    def save(policy):
        together.wait()
        policy.save(tmp_path)

    with ThreadPoolExecutor(3) as threads:
        for _ in range(30):
            list(threads.map(save, policies))
            loaded = maskrl.load(tmp_path)
            assert any(same_weights(loaded, policy) for policy in policies)


def test_a_save_that_never_gets_its_turn_says_so(saved, monkeypatch):
    monkeypatch.setattr(files, "_LOCK_SECONDS", 0.1)
    with files.one_writer(saved), pytest.raises(maskrl.CheckpointError, match="Another process"):
        maskrl.load(saved).save(saved)


@needs_file_limits
def test_a_full_disk_is_named_and_keeps_what_was_there(saved):
    before, larger = maskrl.load(saved), trainer(Pick, hidden=(512,)).policy
    with full_disk(), pytest.raises(maskrl.CheckpointError, match=r"Cannot write.*free space"):
        larger.save(saved)
    assert same_weights(maskrl.load(saved), before) and not list(saved.glob("*.tmp"))


@pytest.mark.parametrize("method", ["read_bytes", "replace"])
def test_a_file_that_is_held_for_a_moment_is_waited_for(saved, method):
    other = trainer(Pick, seed=1).policy
    with held_open(method, times=2):
        other.save(saved)
    with held_open(method, times=2):
        assert same_weights(maskrl.load(saved), other)


def test_a_file_that_stays_held_is_not_called_damaged(saved):
    with held_open("read_bytes"), pytest.raises(maskrl.CheckpointError, match="holds the file"):
        maskrl.load(saved)


def edit(folder, change):
    document = json.loads((folder / "policy.json").read_text())
    change(document)
    (folder / "policy.json").write_text(json.dumps(document))


def cut(folder, pattern):
    (path,) = folder.glob(pattern)
    path.write_bytes(path.read_bytes()[:200])


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda f: cut(f, "*.safetensors"), "cut short"),
        (lambda f: cut(f, "*.json"), "damaged"),
        (lambda f: next(f.glob("*.safetensors")).unlink(), "is missing"),
        (lambda f: (f / "policy.json").unlink(), "holds policy-"),
        (lambda f: edit(f, lambda d: d.update(format=99)), "format 99.*Upgrade"),
        (lambda f: edit(f, lambda d: d.update(sha256="../../etc/x")), "damaged"),
        (lambda f: edit(f, lambda d: d.pop("spec")), "damaged"),
        (lambda f: edit(f, lambda d: d["spec"]["action_space"].update(n=-1)), "damaged"),
        (lambda f: edit(f, lambda d: d["network"].update(hidden=[5])), "in the checkpoint"),
    ],
)
def test_damage_is_named(saved, damage, words):
    damage(saved)
    with pytest.raises(maskrl.CheckpointError, match=words):
        maskrl.load(saved)


def test_a_mask_function_is_passed_in_again(tmp_path):
    def mask(obs, info):
        return info["ok"]

    trainer(lambda: Pick("info.ok"), mask=mask).policy.save(tmp_path)
    obs, info = np.zeros(6), {"ok": np.eye(6)[3]}
    with pytest.raises(maskrl.MaskError, match=r"load\(path, mask="):
        maskrl.load(tmp_path).act(obs, info)
    assert maskrl.load(tmp_path, mask=mask).act(obs, info) == 3
