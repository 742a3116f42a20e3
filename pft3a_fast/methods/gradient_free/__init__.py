"""The peer methods that adjust the model's outputs, and change no weight."""
