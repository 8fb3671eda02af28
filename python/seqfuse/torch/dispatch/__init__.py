"""Bringing each call to a kernel, to torch.library or to its decomposition, with its gradient."""
