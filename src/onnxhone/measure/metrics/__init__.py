"""Each task's usual metric against the user's labels, for the original and a variant alike."""
