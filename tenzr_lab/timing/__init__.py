"""Timing calls and kernels, and running the user's code again without it being noticed."""
