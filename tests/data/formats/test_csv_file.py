"""Text tables as spreadsheets, warehouses and NumPy write them."""

import numpy as np
import pytest

import maskrl
from tests.data.logs import assert_is_plain_frame, plain_frame

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def csv(changes=None, **options):
    return plain_frame().assign(**changes or {}).to_csv(index=False, **options)


def flags(true, false):
    return {"done": np.where(plain_frame()["done"], true, false)}


TEXTS = {
    "decimal commas": lambda: csv(sep=";", decimal=","),
    "decimal commas and tabs": lambda: csv(sep="\t", decimal=","),
    "quoted decimal commas": lambda: csv(decimal=","),
    "titles": lambda: "Dispatch log, March\nAgent,night shift\n\n" + csv(),
    "a header in a comment": lambda: "# " + csv(),
    "t and f": lambda: csv(flags("t", "f") | {"action_mask": "{t,t,f}"}),
    "yes and no": lambda: csv(flags("Yes", "No")),
    "blanks for false": lambda: csv(flags("1", "")),
    "NumPy's str": lambda: csv({"action_mask": "[ True  True False]"}),
    "NumPy's repr": lambda: csv({"action_mask": "array([1, 1,\n       0], dtype=int8)"}),
    "NumPy's scalars": lambda: csv(flags("np.True_", "np.False_") | {"reward": "np.float32(1.5)"}),
    "a tensor": lambda: csv({"action_mask": "tensor([1., 1., 0.], device='cuda:0')"}),
}


@pytest.mark.parametrize("kind", TEXTS)
def test_ordinary_exports_read_as_the_clean_table(kind, tmp_path):
    (tmp_path / "log.csv").write_text(TEXTS[kind](), encoding="utf-8")
    assert_is_plain_frame(maskrl.read_dataset(tmp_path / "log.csv"))


@pytest.mark.parametrize("delimiter", [",", " "])
def test_savetxt(delimiter, tmp_path):
    table = plain_frame().drop(columns="action_mask")
    np.savetxt(tmp_path / "a.txt", table, delimiter=delimiter, header=delimiter.join(table))
    assert maskrl.read_dataset(tmp_path / "a.txt").returns.tolist() == [15] * 4


def test_a_wrapped_array_is_no_open_quote(tmp_path):
    obs = np.arange(1600).reshape(40, 40) / 4
    (tmp_path / "a.csv").write_text(csv({"obs": list(map(repr, obs))}), encoding="utf-8")
    assert maskrl.read_dataset(tmp_path / "a.csv")[1].observations.tolist() == obs[10:20].tolist()


def test_thousands_are_read_only_where_they_are_plain(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text("obs;action;reward;done\n0,5;0;1.234,5;0\n1;1;2.000;1\n")
    assert maskrl.read_dataset(path)[0].rewards.tolist() == [1234.5, 2000]
    path.write_text('obs,action,reward,done\n0.5,0,"1,234",0\n1,1,2,1\n')
    with pytest.raises(maskrl.DataError, match="column reward: the value is '1,234'"):
        maskrl.read_dataset(path)


def test_files_pasted_together_keep_no_second_header(tmp_path):
    frame = plain_frame()
    halves = [half.to_csv(index=False).encode("utf-8-sig") for half in (frame[:20], frame[20:])]
    (tmp_path / "a.csv").write_bytes(b"".join(halves))
    assert_is_plain_frame(maskrl.read_dataset(tmp_path / "a.csv"))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
def test_a_late_accent_is_read_in_its_encoding(encoding, suffix, tmp_path):
    label = "café \N{EN DASH} 5 €"
    frame = plain_frame(3000).drop(columns="action_mask").assign(action="tea")
    frame.loc[2999, "action"] = label
    lines = frame.to_json(orient="records", lines=True, force_ascii=False)
    text = frame.to_csv(index=False) if suffix == "csv" else lines
    (tmp_path / f"a.{suffix}").write_bytes(text.encode(encoding))
    assert maskrl.read_dataset(tmp_path / f"a.{suffix}").action_space.labels == (label, "tea")


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
def test_a_damaged_byte_costs_one_row(suffix, tmp_path):
    frame = plain_frame().assign(note="naïve")
    lines = frame.to_json(orient="records", lines=True, force_ascii=False)
    text = frame.to_csv(index=False) if suffix == "csv" else lines
    (tmp_path / f"a.{suffix}").write_bytes(text.encode().replace(b"3.0625", b"3.\x81625"))
    with pytest.warns(UserWarning, match="Skipped 1 "):
        data = maskrl.read_dataset(tmp_path / f"a.{suffix}", skip_bad=True)
    assert (data.steps, data.skipped) == (39, 1)


def test_a_long_row_of_digits_is_not_rounded(tmp_path):
    boards = [f"{'120' * 8}{i % 3}" for i in range(40)]
    (tmp_path / "a.csv").write_text(csv({"obs": boards}))
    with pytest.raises(maskrl.DataError, match="a row of digits as a list"):
        maskrl.read_dataset(tmp_path / "a.csv")
