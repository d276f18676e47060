"""Peak memory as a run goes on, on the wide workload. POSIX only."""

import resource
import sys

from benchmarks.contestants import maskrl
from benchmarks.workloads import WORKLOADS


def peak_megabytes() -> float:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def main() -> None:
    with maskrl(WORKLOADS["wide"]) as trainer:
        for target in (50_000, 500_000, 2_500_000):
            while (steps := trainer.iterate()) < target:
                pass
            print(f"after {steps:,} steps: {peak_megabytes():.0f} MB")


if __name__ == "__main__":
    main()
