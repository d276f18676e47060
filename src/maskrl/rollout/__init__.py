"""Running policies in environments: the collectors, the players and the callbacks."""
