"""The rule `shard`: loops around a few wide tensors, such as logits, so that those never exist whole."""
