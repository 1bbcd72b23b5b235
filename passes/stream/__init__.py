"""Running the independent terms of a sum one after another, forward and backward, into one accumulator."""
