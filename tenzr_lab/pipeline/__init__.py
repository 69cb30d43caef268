"""A run of a cell or a function, from recording it to its findings. Start at `run.py`, and then read `steps.py`."""
