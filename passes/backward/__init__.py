"""The backward graphs that run: the planned one, and its forms for other gradients."""
