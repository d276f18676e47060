import numpy as np

from tests.toys import Pick, trainer


def test_observation_statistics_equal_those_of_all_the_data():
    normalizer = trainer(Pick).policy._model.normalizer
    data = np.random.default_rng(0).normal(1000, 3, (100, 6)).astype(np.float32)
    for part in np.split(data, [1, 30]):
        normalizer.update(part)
    exact = data.astype(float)
    np.testing.assert_allclose(
        normalizer.apply(data), (exact - exact.mean(0)) / exact.std(0), atol=1e-4
    )
