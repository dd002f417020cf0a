"""Any of timm's networks as a backbone."""
