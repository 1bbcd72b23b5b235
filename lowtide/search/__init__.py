"""The choice of a plan among what the passes propose."""
