"""Generates the tables in hcq/amd/abi and hcq/nv/abi from vendor headers. It fetches and builds nothing."""
