"""One runner for each family of optimizers, and what drives them."""
