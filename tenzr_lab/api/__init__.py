"""The public functions, and `Report`. Each checks its arguments and hands them to `pipeline`."""
