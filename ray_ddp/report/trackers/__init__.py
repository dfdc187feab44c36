"""Reporting to MLflow and W&B. Each client runs in a process of its own.

In rank 0's process they would change the run: both draw from `random` when they retry, W&B wraps
the console on import and may send SIGINT, and a call that hangs cannot be ended.
"""
