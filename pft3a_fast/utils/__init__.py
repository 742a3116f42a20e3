"""Files, devices, locks and private torch access, which any layer may import."""
