"""Recipes that build the training data and train the shipped models. Run each with `python -m`."""
