"""The public objects, and all validation of what users give them."""
