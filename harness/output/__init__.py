"""Typed answers: tell the agent a shape, find the value in its answer, and ask for repairs."""
