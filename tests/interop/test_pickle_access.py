import pytest

from maskrl.errors import CheckpointError, DataError
from maskrl.interop.pickle_access import UnsupportedCheckpoint, as_checkpoint_errors, unsupported


@pytest.mark.parametrize(
    ("fault", "raised", "words"),
    [
        (KeyError("weights"), CheckpointError, " is missing, cut short or not a pickle"),
        (DataError("it is too large"), CheckpointError, ": it is too large"),
        (unsupported("use_lstm"), UnsupportedCheckpoint, ": it uses use_lstm"),
    ],
)
@pytest.mark.parametrize("is_inside", [True, False])
def test_an_error_names_its_file_and_its_folder_only_if_that_is_elsewhere(
    fault, raised, words, is_inside, tmp_path
):
    folder = tmp_path / "policy"
    file = (folder if is_inside else tmp_path) / "policy_state.pkl"
    with (
        pytest.raises(raised) as caught,
        as_checkpoint_errors(folder, "a policy"),
        as_checkpoint_errors(file, "a pickle"),
    ):
        raise type(fault)(*fault.args)
    prefix = "" if is_inside else f"{folder}: "
    assert str(caught.value).startswith(f"{prefix}{file}{words}")
