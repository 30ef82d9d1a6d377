"""The paper's method and its variants, as pure functions. `training/loop.py` puts them together."""
