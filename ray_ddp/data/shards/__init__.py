"""Data sets in many files, local or in S3, that are read a block at a time."""
