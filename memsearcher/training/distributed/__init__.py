"""The Ray actors of a run: where they go, how weights reach the sampler, and what is done when one fails."""
