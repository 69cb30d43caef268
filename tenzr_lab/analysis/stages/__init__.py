"""The readers of compiler output, and the way from each of its lines back to the user's source."""
