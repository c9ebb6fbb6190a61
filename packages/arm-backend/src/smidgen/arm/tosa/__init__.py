"""TOSA 1.0: programs in memory, the lowering to them, their files and Arm's reference model."""
