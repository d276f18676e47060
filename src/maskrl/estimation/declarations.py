"""The settings that `estimate` takes for a controller. The command line reads them too.

This module must import no PyTorch, so that the command line starts quickly.
"""

from maskrl.spec.structure import DECLARATIONS

FOR_CONTROLLERS = [
    "binary_mask",
    "order",
    "joint_mask",
    "candidates_part",
    *(name for name in DECLARATIONS if name != "duration"),
]
"""What a saved policy knows of its observations and actions, and a controller has to be told."""
