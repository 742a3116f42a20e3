"""The peer methods that update the model's weights."""
