"""How each format version lays the parts of a run out in files."""
