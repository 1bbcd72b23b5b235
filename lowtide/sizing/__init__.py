"""`lowtide.fit`: what a job would need on a card, worked out on tensors without data."""
