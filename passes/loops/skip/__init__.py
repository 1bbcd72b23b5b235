"""Lets a loop skip the rows that do not count, such as the tokens whose label is ignored."""
