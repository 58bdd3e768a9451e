"""The implementations of the tower's ops, and the choice between them."""
