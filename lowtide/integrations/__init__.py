"""What particular libraries need, one file for each. `lowtide.libraries` loads a file only if its library is loaded."""
