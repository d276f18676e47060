import pickle

from maskrl.errors import (
    EnvError,
    EpisodePlace,
    NonFiniteNetworkError,
    episode_place_of,
    note_raised_by,
    note_raised_by_rule,
    origins_of,
)

PLACE = EpisodePlace.of(copy=2, total_steps=417, step=3, seed=5)
TEXT = "environment 2, step 417 (step 3 of the episode with seed 5)"


def through_pickle(value):
    return pickle.loads(pickle.dumps(value))


def test_a_place_keeps_its_fields_when_it_is_extended_and_pickled():
    place = through_pickle(PLACE.for_agent("a").add_prefix("the end of "))
    assert place == f"the end of agent 'a' in {TEXT}"
    assert (place.copy, place.step, place.seed, place.agent) == (2, 3, 5, "'a'")
    assert PLACE.agent is None


def test_an_error_keeps_its_places_and_its_row_when_it_is_pickled():
    error = through_pickle(NonFiniteNetworkError("NaN.", row=4)._at(PLACE)._at("policy 'a'"))
    assert str(error) == f"policy 'a': {TEXT}: NaN."
    assert error._row == 4 and episode_place_of(error).seed == 5


def test_text_that_reads_like_a_place_is_none():
    assert episode_place_of(EnvError("Broken.")._at(TEXT)) is None


def test_a_foreign_exception_keeps_what_raised_it_and_where():
    error = KeyError("x")
    note_raised_by_rule(error, (1,), "")
    note_raised_by(error, "the mask function", PLACE.for_agent("a"))
    error = through_pickle(error)
    assert error.__notes__ == [
        "maskrl: raised by the rule for (1,). ",
        f"maskrl: raised by the mask function in agent 'a' in {TEXT}.",
    ]
    culprits = [origin.culprit for origin in origins_of(error)]
    assert culprits == ["the rule for (1,)", "the mask function in agent 'a'"]
    assert episode_place_of(error).step == 3
