"""Training code as people write it, held to recorded figures. See docs/testing.md."""
