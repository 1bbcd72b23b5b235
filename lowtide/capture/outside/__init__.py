"""A loss outside the compiled code: a wide output records what is done to it, and the record is compiled."""
