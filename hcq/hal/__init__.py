"""What a vendor's package provides, and the seam to the operating system."""
