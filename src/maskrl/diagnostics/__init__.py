"""Finding an environment's faults: the checker, reproducing a failure, and video."""
