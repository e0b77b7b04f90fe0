"""Changes a differentiated stage: for `Precision`, for XLA's sake, and for speed on a CPU."""
