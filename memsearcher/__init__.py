"""Train and evaluate search agents that carry a short rewritten memory instead of their history."""

__version__ = "0.1.0"
