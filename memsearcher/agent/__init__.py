"""Trajectories, protocols, parsing and the one agent loop. Standard library only."""
