"""Act from an exported policy with nothing but onnxruntime and NumPy installed.

maskrl export runs/taxi policy.onnx
python serve_onnx.py policy.onnx
"""

import sys

import numpy as np
import onnxruntime

session = onnxruntime.InferenceSession(sys.argv[1])

# Three observations of zeros. Put your own here, under the names of their keys.
feed = {}
for port in session.get_inputs():
    dtype = np.int64 if port.type == "tensor(int64)" else np.float32
    feed[port.name] = np.zeros((3, *port.shape[1:]), dtype)

# Only the last action is legal in the first two rows, and none in the third.
if "action_mask" in feed:
    feed["action_mask"].reshape(3, -1)[:2, -1] = 1

for port, values in zip(session.get_outputs(), session.run(None, feed), strict=True):
    print(f"{port.name}: {values}")
