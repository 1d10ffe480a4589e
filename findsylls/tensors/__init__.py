"""The types that stages exchange, and their shared tensor operations."""
