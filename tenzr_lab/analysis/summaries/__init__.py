"""Programs as plain data, for saved reports, diffs and budgets; and the conclusions that views put into words."""
