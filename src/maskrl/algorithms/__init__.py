"""The algorithms. Each is a loss and an update, on the trainer that `training` provides."""
