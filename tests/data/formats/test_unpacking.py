"""Compressed logs, zip archives and workbooks."""

import gzip
import zipfile

import openpyxl
import pandas as pd
import pyarrow as pa
import pytest

import maskrl
from maskrl.data.formats import unpacking
from tests.data.logs import assert_is_plain_frame, plain_frame

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

CSV = plain_frame().to_csv(index=False).encode()


@pytest.mark.parametrize("name", ["a.csv.gz", "a.csv.bz2", "a.csv.zst", "a.csv.lz4"])
def test_a_compressed_log_is_found_in_its_folder(name, tmp_path):
    with pa.output_stream(tmp_path / name) as file:
        file.write(CSV)
    assert_is_plain_frame(maskrl.read_dataset(tmp_path))


def test_compression_is_told_by_content(tmp_path):
    (tmp_path / "a.csv").write_bytes(gzip.compress(CSV))
    (tmp_path / "b.csv.gz").write_bytes(CSV)
    (tmp_path / "c.parquet.gz").write_bytes(gzip.compress(plain_frame().to_parquet()))
    for path in tmp_path.iterdir():
        assert_is_plain_frame(maskrl.read_dataset(path))


def test_an_archive_is_read_as_a_folder_and_named_in_errors(tmp_path):
    frame = plain_frame()
    for reward in (1.5, "x"):
        with zipfile.ZipFile(tmp_path / "logs.zip", "w") as archive:
            archive.writestr("logs/day10.csv.gz", gzip.compress(frame[20:].to_csv().encode()))
            archive.writestr("logs/day9.csv", frame[:20].to_csv().replace("1.5,T", f"{reward},T"))
            archive.writestr("__MACOSX/logs/._day9.csv", b"\0\5")
        if reward == 1.5:
            assert_is_plain_frame(maskrl.read_dataset(tmp_path))
    with pytest.raises(maskrl.DataError, match=r"logs.zip.logs.day9.csv, row 9 \(line 11\)"):
        maskrl.read_dataset(tmp_path / "logs.zip")


def test_an_archive_beside_its_content_is_not_read_twice(tmp_path):
    plain_frame().to_csv(tmp_path / "a.csv")
    plain_frame().to_csv(tmp_path / "a.zip")
    with pytest.warns(UserWarning, match="Not read, for their suffix: a.zip"):
        assert_is_plain_frame(maskrl.read_dataset(tmp_path))


def test_a_small_file_that_unpacks_to_much_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(unpacking, "_ALWAYS_ALLOWED", 2**20)
    spaces = b" " * 2**23
    (tmp_path / "a.json.gz").write_bytes(gzip.compress(spaces))
    with zipfile.ZipFile(tmp_path / "b.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("b.json", spaces)
    for path in tmp_path.iterdir():
        with pytest.raises(maskrl.DataError, match=rf"{path.name}: it unpacks to over"):
            maskrl.read_dataset(path, skip_bad=True)
    (tmp_path / "c.csv.gz").write_bytes(gzip.compress(b"obs,action,done\n" + b"0.5,1,1\n" * 2**12))
    assert maskrl.read_dataset(tmp_path / "c.csv.gz").steps == 2**12


def test_a_cut_archive_keeps_what_comes_before_the_cut(tmp_path):
    content = gzip.compress(plain_frame(3000).to_json(orient="records", lines=True).encode())
    (tmp_path / "a.jsonl.gz").write_bytes(content[:-100])
    with pytest.warns(UserWarning, match="cut short"):
        assert 2800 < maskrl.read_dataset(tmp_path, skip_bad=True).steps < 3000


def test_a_workbook_with_a_title_and_other_sheets(tmp_path, capsys):
    path = tmp_path / "log.xlsx"
    with pd.ExcelWriter(path) as writer:
        pd.DataFrame({"total": [60]}).to_excel(writer, sheet_name="Summary")
        plain_frame()[:20].to_excel(writer, sheet_name="March", startrow=2, startcol=1, index=False)
        plain_frame()[20:].to_excel(writer, sheet_name="April")
        writer.sheets["March"]["A1"] = "Dispatch log"
    assert_is_plain_frame(maskrl.read_dataset(path))
    said = capsys.readouterr().err
    assert "passed over the sheets 'Summary'" in said
    assert "read the sheets 'March', 'April'" in said

    book = openpyxl.load_workbook(path)
    book["April"]["E4"] = "#DIV/0!"
    book.save(path)
    with pytest.raises(maskrl.DataError, match=r"'April', row 2 \(line 4\), column reward"):
        maskrl.read_dataset(path)
