"""Graphs as files. docs/graphs.md describes the format."""
