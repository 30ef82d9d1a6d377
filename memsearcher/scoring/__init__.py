"""Answer metrics and the reward."""
