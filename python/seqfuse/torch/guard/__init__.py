"""What is attached to a module, and whether its code is still the code that we know."""
