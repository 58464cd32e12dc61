"""What objectives build: the transformer with its input and output layers."""
