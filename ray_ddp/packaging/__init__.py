"""Finding a recipe, and packing its code for workers and for the run folder."""
