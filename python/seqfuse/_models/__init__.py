"""Whole models, from their checkpoints, with no PyTorch. See docs/models.md."""
