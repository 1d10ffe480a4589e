"""Inputs of every kind as `AudioItem`s, and their decoding."""
