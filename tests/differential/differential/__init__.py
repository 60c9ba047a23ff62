"""Tests the embedded device against ONNX Runtime on generated models.

`catalog` makes case N of a seed with a generator from `operators` or `graphs`. `judge` runs it on both
`engines` and has `compare` look at the results. `workers` does that in processes, and `report` sums up.

No generator makes what the standard leaves undefined, since either answer would be right:

- a cast from float to integer of NaN or of a value out of range;
- an integer division by zero, signed overflow, a negative power of an integer, and before opset 28 a
  shift by the type's width or more;
- indices out of range, and duplicate indices of a scatter without a reduction;
- the order of `TopK` with `sorted=0`, and NaN in `TopK`, `ArgMax`, `ArgMin`, `Hardmax` or a quantisation;
- equal scores in `NonMaxSuppression`;
- a pooling window that holds only padding, the mean of nothing, and the logarithm of an integer;
- how interpolated integers are rounded, and which pixel is nearest where that hinges on rounding;
- a row of attention in which every key is masked;
- sums whose overflow depends on their order, and weights that are not finite where they meet padding.
"""

import os

# These are read when the libraries load. One thread for each engine makes `--jobs` the number of cores.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["OPENBLAS_NUM_THREADS"] = "1"
