"""Drives tailgate, the rollout dispatcher, from Python."""
