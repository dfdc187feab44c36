"""The default launcher: Ray Train's TorchTrainer."""
