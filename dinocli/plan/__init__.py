"""A recipe, the images and the machine in; one frozen Plan out."""
