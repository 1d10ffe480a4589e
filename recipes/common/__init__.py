"""What the recipes of the trained models share: the training corpus, the losses and the training procedure."""
