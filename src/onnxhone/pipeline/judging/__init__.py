"""From a file as written to its verdict."""
