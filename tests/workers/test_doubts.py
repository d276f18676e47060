from tests.envs.watch.watched import Doors, warnings_of


def test_what_workers_see_is_warned_of_once_in_the_trainers_process():
    (message,) = warnings_of(lambda: Doors("tail"), steps=1024, workers=2)
    assert 'mask="tail"' in message
