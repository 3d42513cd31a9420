"""Span attention: query i sees the keys start[i] <= j < end[i]."""
