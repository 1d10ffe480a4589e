"""File formats, downloads and the overwrite check. Importing them does not load torch."""
