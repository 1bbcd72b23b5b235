"""A differential fuzzer: random training programs, through lowtide and eagerly. Run `python -m tools.fuzz`."""
