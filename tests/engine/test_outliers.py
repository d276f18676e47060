import numpy as np
import pytest
from gymnasium import spaces

from maskrl.engine.normalizer import Normalizer
from maskrl.spec.features import FeatureSpec

ROWS = 2048


def fit(batches):
    """Return a normaliser of one feature after these batches, and the outliers that it named."""
    normalizer = Normalizer(FeatureSpec(spaces.Box(-np.inf, np.inf, (1,))), ("real",))
    outliers = []
    for batch in batches:
        outliers += normalizer.update(np.array(batch, np.float32)[:, None])
    return normalizer, outliers


def normal(batches=12):
    return np.random.default_rng(0).normal(5, 1, (batches, ROWS))


@pytest.mark.parametrize("batch", [0, 1, 11])
@pytest.mark.parametrize("value", [999, -9999, 999_999, 3e38])
def test_one_wild_value_leaves_the_statistics_as_they_were(batch, value):
    clean = normal()
    data = clean.copy()
    data[batch, 7] = value
    normalizer, (outlier,) = fit(data)
    assert normalizer.mean[0] == pytest.approx(clean.mean(), abs=1e-3)
    assert normalizer.variance[0] == pytest.approx(clean.var(), abs=1e-3)
    assert (outlier.row, outlier.value) == (7, np.float32(value))
    assert 0 < outlier.low < 3 < 7 < outlier.high < 10


@pytest.mark.parametrize("share", [0.001, 0.05, 0.3])
def test_a_marker_for_missing_does_not_build_up(share):
    data = normal(40)
    data[np.random.default_rng(1).random(data.shape) < share] = -9999
    normalizer, outliers = fit(data)
    assert 1 - share - 0.03 < normalizer.variance[0] < 1.03
    assert {outlier.value for outlier in outliers} == {-9999}


def test_a_simulation_that_blows_up_for_one_episode_is_bounded():
    data = normal()
    data[10, :150] = np.geomspace(1e3, 1e30, 150)
    normalizer, outliers = fit(data)
    # Each of them counts as 10 standard deviations at most.
    assert normalizer.variance[0] < 1 + 150 * 10**2 / data.size
    assert len(outliers) == 1


def test_a_sensor_that_hangs_for_a_rollout_is_bounded_and_a_new_level_is_reached():
    hung = [*normal(), np.full(ROWS, 1e4)]
    normalizer, outliers = fit(hung)
    assert normalizer.variance[0] < 1 + 10**2 / 13
    assert len(outliers) == 1
    normalizer, _ = fit([*hung, *np.full((8, ROWS), 1e4)])
    assert abs(normalizer.apply(np.float32([[1e4]]))) < 3


@pytest.mark.parametrize("flags", [0, 0.003, 0.5])
def test_a_wild_value_among_flags_or_zeros_is_left_out(flags):
    clean = (np.random.default_rng(0).random((3, ROWS)) < flags).astype(float)
    data = clean.copy()
    data[1, 0] = 999_999
    normalizer, outliers = fit(data)
    assert normalizer.variance[0] == pytest.approx(clean.var(), abs=2e-4)
    assert len(outliers) == 1


LATE = (np.arange(12) >= 8)[:, None]
SHAPE = (12, ROWS)
SOUND = {
    "new scale": lambda rng: rng.normal(size=SHAPE) * np.where(LATE, 1000, 1),
    "new offset": lambda rng: rng.normal(size=SHAPE) + 1000 * LATE,
    "new scale of counts": lambda rng: rng.integers(4, size=SHAPE) * np.where(LATE, 1000, 1),
    "new scale in a quarter": lambda rng: (
        rng.normal(size=SHAPE) * np.where(LATE & (rng.random(SHAPE) < 0.25), 1000, 1)
    ),
    "constant at first": lambda rng: rng.normal(size=SHAPE) * 1000 * LATE,
    "clock": lambda rng: np.arange(12.0 * ROWS).reshape(SHAPE),
    "rare flag": lambda rng: rng.random(SHAPE) < 2e-4,
    "rare amounts": lambda rng: (rng.random(SHAPE) < 0.005) * rng.uniform(100, 1000, SHAPE),
    "zero or much": lambda rng: 5000.0 * (rng.random(SHAPE) < 0.2),
    "lognormal": lambda rng: rng.lognormal(size=SHAPE),
}


@pytest.mark.parametrize("kind", SOUND)
def test_sound_features_get_the_plain_statistics(kind):
    data = SOUND[kind](np.random.default_rng(0)).astype(np.float32).astype(float)
    normalizer, outliers = fit(data)
    assert not outliers
    assert normalizer.mean[0] == pytest.approx(data.mean())
    assert normalizer.variance[0] == pytest.approx(data.var())


def test_a_new_range_in_part_of_each_rollout_is_followed_late_in_a_run():
    data = normal(306)
    data[300:, : ROWS // 4] *= 1000
    normalizer, _ = fit(data)
    assert data.std() / 3 < np.sqrt(normalizer.variance[0]) <= data.std()


def test_a_marker_in_every_rollout_does_not_let_one_blow_up_in():
    data = normal(40)
    data[:, -100:] = -9999
    data[30, :150] = np.geomspace(1e4, 1e30, 150)
    normalizer, _ = fit(data)
    assert normalizer.variance[0] < 1.5
