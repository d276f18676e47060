"""Action masks: where they are, the forms that they may take, and the checks on them."""
