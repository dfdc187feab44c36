"""What ranks do together: collectives, summing gradients, and holding the model."""
