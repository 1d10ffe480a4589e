"""Training of the taggers, shared by `finetune` and the recipes: targets, augmentation, batches and the module."""
