"""From a user's PyTorch function to an `Expression`, and from an expression to its derivative."""
