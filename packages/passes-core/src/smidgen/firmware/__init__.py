"""What the backends share once a model is C: its interface, its packaging and ways to run it."""
