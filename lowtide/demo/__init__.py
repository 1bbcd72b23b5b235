"""`lowtide demo`: one language model trained three ways, with measured memory, time and loss."""
