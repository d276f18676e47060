"""d3rlpy's discrete CQL on a log of Taxi.

Run by `benchmarks.q_learning` with the Python of another virtual environment, after
`pip install d3rlpy`. Its last line has the seconds taken and all Q-values as JSON. d3rlpy's
defaults are made for millions of updates, so it gets maskrl's rate, minibatch and count of them.
"""

import argparse
import json
import time

import d3rlpy
import numpy as np
import torch

UPDATES = 12_000
STATES = np.eye(500, dtype=np.float32)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log", help="an .npz file")
    parser.add_argument("seed", type=int)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    d3rlpy.seed(arguments.seed)

    log = np.load(arguments.log)
    dataset = d3rlpy.dataset.MDPDataset(
        observations=STATES[log["obs"]],
        actions=log["action"],
        rewards=log["reward"],
        terminals=log["terminated"],
        timeouts=log["truncated"] & ~log["terminated"],
        action_space=d3rlpy.ActionSpace.DISCRETE,
        action_size=6,
    )
    cql = d3rlpy.algos.DiscreteCQLConfig(
        learning_rate=1e-3,
        batch_size=256,
        target_update_interval=100,
        encoder_factory=d3rlpy.models.VectorEncoderFactory([64, 64]),
    ).create()
    started = time.perf_counter()
    no_files = d3rlpy.logging.NoopAdapterFactory()
    cql.fit(dataset, UPDATES, UPDATES, logger_adapter=no_files, show_progress=False)
    seconds = time.perf_counter() - started
    q = np.stack([cql.predict_value(STATES, np.full(500, action)) for action in range(6)], 1)
    print(json.dumps({"seconds": seconds, "q": q.tolist()}))


if __name__ == "__main__":
    main()
