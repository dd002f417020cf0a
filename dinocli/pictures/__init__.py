"""PCA and attention maps, crop sheets and the HTML report."""
