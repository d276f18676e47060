import json
import sys

import numpy as np
import pytest

import maskrl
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
        files = tuple((path.name, path.read_bytes()) for path in sorted(saved.iterdir()))
        states[files] = None
        return look

    previous = sys.gettrace()
    sys.settrace(look)
    try:
        new.save(saved)
    finally:
        sys.settrace(previous)

    is_new = []
    for index, files in enumerate(states):
        (folder := saved.with_name(str(index))).mkdir()
        for name, content in files:
            (folder / name).write_bytes(content)
        loaded = maskrl.load(folder)
        is_new.append(same_weights(loaded, new))
        assert is_new[-1] or same_weights(loaded, old)
        new.save(folder)
        assert len(list(folder.iterdir())) == 2
    assert len(is_new) >= 6 and is_new == sorted(is_new) and not is_new[0] and is_new[-1]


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
