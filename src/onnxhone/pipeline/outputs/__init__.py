"""Giving files their names without destroying any that the user cannot make again."""
