"""Ways to sum gradients over ranks, behind the one interface in base.py."""
