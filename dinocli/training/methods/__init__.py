"""The training methods, each behind the interface in base.py."""
