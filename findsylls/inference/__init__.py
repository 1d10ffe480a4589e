"""The inference pipeline, and streams.

AudioItem -> data.loading -> chunking -> batching -> model (loop) -> merging -> Result | Failure
"""
