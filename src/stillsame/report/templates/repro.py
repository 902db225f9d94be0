"""Shows how two results of one layer differ, for equal inputs. It needs only NumPy.

finding.txt names the layer. arrays.npz holds its inputs, and the two results as `a` and `b`.
"""

import sys
from pathlib import Path

import numpy as np

arrays = np.load(Path(__file__).with_name("arrays.npz"))
for name in arrays.files:
    print(f"{name}: {arrays[name].dtype} {list(arrays[name].shape)}")
a, b = (np.atleast_1d(arrays[side]) * 1.0 for side in "ab")
if a.shape != b.shape:
    sys.exit("The shapes differ.")

with np.errstate(invalid="ignore"):
    error = np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, np.abs(a - b))
worst = np.unravel_index(np.argmax(error), error.shape)
print(f"{np.count_nonzero(error)} of {error.size} values differ")
print(f"relative gap: {np.linalg.norm(error) / np.linalg.norm(a[np.isfinite(a)]):.1e}")
print(f"worst, at {[int(i) for i in worst]}: a is {a[worst]}, b is {b[worst]}")
sys.exit(int(error.any()))
