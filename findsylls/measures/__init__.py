"""Phonetic measures of syllables: rate, pauses and rhythm."""
