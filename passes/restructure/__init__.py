"""Changes to a whole program's form that come before its layers are folded, and before any other pass."""
