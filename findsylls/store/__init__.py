"""The token store: its Parquet shards, the identity of items, and the sessions that write and resume it."""
