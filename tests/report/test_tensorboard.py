import json

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.toys import Pick, trainer


def test_tensorboard_gets_the_same_rows(tmp_path):
    trainer(Pick, out=tmp_path, tensorboard=True).learn(256).learn(256)
    rows = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("return")
    assert [(x.step, x.value) for x in events] == [
        (x["steps"], pytest.approx(x["return"])) for x in rows
    ]
