"""Programs as plain data, for saved reports, diffs and budgets."""
