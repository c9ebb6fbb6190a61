"""What a kernel costs in `cycles`, `flash` and `stack`, known without a compiler or an emulator."""
