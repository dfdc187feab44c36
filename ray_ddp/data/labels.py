"""The label of a token or a sample that does not count in the loss."""

NO_LABEL = -100  # torch's default ignore_index
