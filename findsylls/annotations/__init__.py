"""Interpretation of annotations: tiers, speakers, phone labels, and pairing with recordings."""
