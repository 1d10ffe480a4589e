"""Scoring against annotations. Only `metrics` imports torch."""
