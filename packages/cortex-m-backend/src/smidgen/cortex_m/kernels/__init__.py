"""Kernels: the contract in `kernel`, and one family per instruction set."""
