"""The run folder, on a disk or in object storage."""
