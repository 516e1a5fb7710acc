"""Networks from the literature on `lobcod_ops`. Run one from the repository's root: `python -m examples.cdlnet`."""
