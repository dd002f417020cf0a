"""What is learned. Each method is a folder, and `base.py` says what it provides."""
