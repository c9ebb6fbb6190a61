"""Compiling TOSA for an Ethos-U with Arm's Vela."""
