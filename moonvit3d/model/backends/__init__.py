"""The ways to run the tower, and the choice between them. Only this folder imports the kernels."""
