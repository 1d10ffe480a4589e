"""The `Syllabifier`, its input validation, config, fingerprint and serialization."""
