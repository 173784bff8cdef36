"""The hot path: check, patch, write the ring, fence, doorbell."""
