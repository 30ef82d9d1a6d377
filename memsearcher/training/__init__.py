"""A training run on Ray. `grpo.py` is the algorithm; `run.py` puts the stages in order."""
