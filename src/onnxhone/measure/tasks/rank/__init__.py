"""Scores that put candidates in order."""
