"""What programs and compiler output mean."""
