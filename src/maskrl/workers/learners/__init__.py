"""`learners=N`: other processes that compute their share of each minibatch's gradient."""
