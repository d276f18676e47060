"""Small files that ask for huge things, and files that are not what they seem."""

import json
import shutil
import zipfile
from pathlib import Path

import pytest

import maskrl
from maskrl.interop.config_files import read_config
from tests.toys import Pick

STORED = Path(__file__).parents[1] / "stored" / "format-1"
HUGE_BOX = {"type": "Box", "low": [0], "high": [1], "shape": [10**5] * 2, "dtype": "float32"}


@pytest.mark.parametrize("kind", ["policy", "run"])
@pytest.mark.parametrize(
    ("section", "changes"),
    [
        ("network", {"hidden": [30_000] * 2}),
        ("network", {"hidden": [10**10]}),
        ("network", {"hidden": [1] * 10**5}),
        ("network", {"memory_size": 10**5}),
        ("spec", {"observation_space": HUGE_BOX}),
        ("spec", {"action_space": {"type": "MultiBinary", "n": 10**7}}),
        ("spec", {"action_space": {"type": "Discrete", "n": 10**10, "start": 0, "dtype": "int64"}}),
    ],
)
def test_sizes_far_beyond_the_arrays_are_refused(kind, section, changes, tmp_path):
    folder = shutil.copytree(STORED / "run", tmp_path / "run")
    document = json.loads((folder / f"{kind}.json").read_text())
    document.get("policy", document)[section] |= changes
    (folder / f"{kind}.json").write_text(json.dumps(document))
    with pytest.raises(maskrl.CheckpointError, match=r"would take [\d,]+ numbers, but its arrays"):
        maskrl.load(folder) if kind == "policy" else maskrl.PPO.resume(folder, Pick, eval_env=Pick)


def aliased(first, form):
    lines = [f"a0: &a0 {first}"]
    lines += [f"a{n}: &a{n} " + form % ", ".join([f"*a{n - 1}"] * 9) for n in range(1, 12)]
    return "\n".join(lines)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("lists.yaml", aliased("[1, 1]", "[%s]")),
        ("merges.yaml", aliased("{x: 1}", "{<<: [%s]}")),
        ("cycle.yaml", "a: &a [*a]"),
        ("deep.yaml", "a: " + "[" * 200 + "]" * 200),
        ("deep.json", '{"a":' + "[" * 5000 + "]" * 5000 + "}"),
        ("deep.toml", "a = " + "[" * 5000 + "]" * 5000),
    ],
    ids=lambda value: value[:11],
)
def test_a_config_without_end_is_refused(name, text, tmp_path):
    (tmp_path / name).write_text(text)
    with pytest.raises(maskrl.SettingsError, match=r"nested over 64|aliases repeat over"):
        read_config(tmp_path / name)


def test_ordinary_aliases_and_long_lists_are_read(tmp_path, monkeypatch):
    monkeypatch.setattr("maskrl.interop.config_files.MOST_REPEATED", 100)
    (tmp_path / "a.yaml").write_text("a: &a {x: 1}\nb: {<<: *a, y: 2}")
    assert read_config(tmp_path / "a.yaml")["b"] == {"x": 1, "y": 2}
    (tmp_path / "a.json").write_text(json.dumps({"a": [0] * 1000}))
    assert len(read_config(tmp_path / "a.json")["a"]) == 1000


@pytest.mark.parametrize("entry", ["policy.pth", "a/policy_state.pkl"])
def test_a_zip_that_unpacks_too_far_is_refused(entry, tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(entry, bytes(20 << 20))
    with pytest.raises(maskrl.CheckpointError, match="unpacks to 20 MB"):
        maskrl.load(tmp_path / "a.zip")


def test_rllibs_single_file_format_is_named(tmp_path):
    (tmp_path / "checkpoint-30").touch()
    for path in (tmp_path, tmp_path / "checkpoint-30"):
        with pytest.raises(maskrl.CheckpointError, match=r"Ray 2\.0 and earlier"):
            maskrl.load(path)


def test_a_key_of_thousands_of_dots_is_refused_before_it_is_parsed(tmp_path):
    (tmp_path / "deep.toml").write_text("a" + ".a" * 200_000 + "=1")
    with pytest.raises(maskrl.SettingsError, match="nested over 64 deep"):
        read_config(tmp_path / "deep.toml")
