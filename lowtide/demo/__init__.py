"""`lowtide demo`: one language model trained several ways, with measured memory, time and loss."""
