"""What operators of both formats are made of, in plain PyTorch."""
