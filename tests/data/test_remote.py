"""Logs at a URI."""

import pytest

import maskrl
from maskrl.data.remote import without_secrets
from tests.data.logs import WRITERS, assert_matches, logged_rows

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def test_a_uri_is_read_through_arrows_file_system_and_named_in_errors(tmp_path):
    rows = logged_rows()
    uri = tmp_path.as_uri()
    WRITERS["a.jsonl"](rows, tmp_path / "a.jsonl")
    for source in (uri, f"{uri}/a.jsonl", f"{uri}/*.jsonl"):
        assert_matches(maskrl.read_dataset(source), rows)
    rows[5]["action"] = None
    WRITERS["a.jsonl"](rows, tmp_path / "a.jsonl")
    with pytest.raises(maskrl.DataError, match=f"^{uri}/a.jsonl, row 5"):
        maskrl.read_dataset(uri)
    with pytest.raises(maskrl.DataError, match="holds no files"):
        maskrl.read_dataset(f"{uri}/none")


@pytest.mark.parametrize(
    ("uri", "expected"),
    [
        ("s3://key:ab/cd+ef@bucket/logs?region=x", "s3://bucket/logs"),
        ("s3://key:secret@bucket/a@b", "s3://bucket/a@b"),
        ("hdfs://host:8020/a@b", "hdfs://host:8020/a@b"),
    ],
)
def test_a_uri_is_shown_without_its_secret(uri, expected):
    assert without_secrets(uri) == expected
