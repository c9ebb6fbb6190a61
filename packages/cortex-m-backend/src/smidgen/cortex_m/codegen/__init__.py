"""Writes a planned model as C and assembly."""
