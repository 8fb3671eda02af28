"""The Parameter of a frozen model, and its packed and rounded forms."""
