"""Packets as relocatable images: symbolic numbers, bit layouts, slots and sites."""
