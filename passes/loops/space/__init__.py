"""Loops over tiles of space. Neighbouring tiles overlap by a *halo*, and a norm's statistics end a loop."""
