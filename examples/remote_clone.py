"""Learning from masked history on a remote node, as one Ray task that returns the policy.

The logs are a path on that node, or a URI such as s3://bucket/logs. history.py writes some.
"""

import argparse

import history
import ray

import maskrl


@ray.remote(num_cpus=1)
def clone(logs: str, beta: float) -> tuple[maskrl.Policy, dict[str, float]]:
    with maskrl.MARWIL(
        logs, beta=beta, hidden=(256, 256), eval_env=history.Queue, callbacks=history.late_jobs
    ) as trainer:
        return trainer.learn(epochs=20).policy, trainer.metrics


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("logs")
    parser.add_argument("--address", default="auto")
    parser.add_argument("--resource", help="a custom resource, to pick the node")
    parser.add_argument("--out", default="runs/remote")
    arguments = parser.parse_args()
    ray.init(arguments.address, ignore_reinit_error=True)
    ray.cloudpickle.register_pickle_by_value(history)  # The node does not have this file.
    task = clone.options(resources={arguments.resource: 1} if arguments.resource else {})
    policy, metrics = ray.get(task.remote(arguments.logs, beta=1.0))
    policy.save(arguments.out)
    print(f"return {metrics['eval/return']:.2f}, late jobs {metrics['eval/custom/late_jobs']:.2f}")


if __name__ == "__main__":
    main()
