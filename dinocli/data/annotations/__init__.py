"""Sets that are labelled pixel by pixel: by masks, or by outlines."""
