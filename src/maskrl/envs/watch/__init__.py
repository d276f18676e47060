"""What training and `check_env` both look for in an environment's first steps."""
