"""What passes need to know about exported ATen graphs."""
