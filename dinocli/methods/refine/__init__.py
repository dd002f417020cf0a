"""Refine: find what tells the images apart in a trained backbone, then teach it to the CLS token."""
