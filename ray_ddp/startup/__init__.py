"""Opens a run: loads a recipe's data and model, restores its state, and builds the loop."""
