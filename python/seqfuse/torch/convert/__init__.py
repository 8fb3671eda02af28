"""Converting a model in place, and telling the user what came of it."""
