import json

import pytest

import maskrl
from tests.toys import Pick, trainer


class Diary(maskrl.Callback):
    def __init__(self, error=None):
        self.entries, self.error = [], error

    def on_run_start(self, trainer):
        self.entries.append(json.loads(json.dumps(trainer.settings))["lr"])

    def on_update(self, trainer, metrics):
        if self.error:
            raise self.error

    def on_run_end(self, trainer, error):
        self.entries += [error, (trainer._folder.path / "run.json").exists()]


def test_callbacks_hear_of_a_runs_start_and_of_its_end_once_it_is_saved(tmp_path):
    diary = Diary()
    trainer(Pick, callbacks=diary, lr=0.5, out=tmp_path).learn(1)
    assert diary.entries == [0.5, None, True]


def test_they_hear_of_the_error_that_ends_it(tmp_path):
    diary = Diary(KeyError("pruned"))
    with pytest.raises(KeyError):
        trainer(Pick, callbacks=diary, lr=0.5, out=tmp_path).learn(1)
    assert diary.entries == [0.5, diary.error, True]


def test_one_that_fails_at_the_end_does_not_keep_the_next_from_hearing_of_it(tmp_path):
    class Failing(maskrl.Callback):
        def on_run_end(self, trainer, error):
            raise OSError("offline")

    diary = Diary()
    with pytest.raises(OSError, match="offline"):
        trainer(Pick, callbacks=[Failing(), diary], lr=0.5, out=tmp_path).learn(1)
    assert diary.entries == [0.5, None, True]
