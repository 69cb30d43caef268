"""Moved to `sources`."""

from tenzr_lab.compat import sources

Span = sources.Span
user_spans = sources.user_spans
