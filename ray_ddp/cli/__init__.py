"""What the commands share: flags, settings files and exit codes."""
