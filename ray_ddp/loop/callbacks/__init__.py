"""The features that are built on `Callback`."""
