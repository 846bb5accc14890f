"""Turns, session actors and the pool of agent processes."""
