"""From CUDA C++ to binaries, and what hcq knows about a binary, whichever vendor it is for."""
