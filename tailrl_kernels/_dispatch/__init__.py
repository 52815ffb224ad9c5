"""How an op is registered with PyTorch: schemas, fakes, vmap, derivatives and the shortcut."""
