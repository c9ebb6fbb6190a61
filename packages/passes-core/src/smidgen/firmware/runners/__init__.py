"""Build a model's C once, and run many samples through it on the host or on QEMU."""
