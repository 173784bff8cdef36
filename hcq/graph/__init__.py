"""Capturing ordered work, and replaying it with other arguments."""
