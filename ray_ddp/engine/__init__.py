"""The training loop. It runs in any process group and never imports Ray."""
