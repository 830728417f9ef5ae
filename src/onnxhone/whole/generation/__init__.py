"""Models that write text, judged in their own loop."""
