"""Our weights file, and a converter for each foreign format."""
