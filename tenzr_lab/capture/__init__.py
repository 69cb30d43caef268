"""From Python to a `Program`: by recording it as it runs, or by tracing a function."""
