"""From images to features: the embedding loop, embedding files, search and copies."""
