"""What open devices share: rings, allocators, waits and executables. It trusts its callers."""
