"""Leaving out the work on tokens that no output depends on. These rewrites change many nodes at once, in place."""
