"""The DINO, iBOT and KoLeo losses, and the balancing of the teacher."""
