"""One pure converter per checkpoint family, from its config and tensors to ours."""
