"""The TFLite format."""
