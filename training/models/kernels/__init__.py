"""Products and attention on plain tensors. They know no model, so the heads and the speed patches can share them."""
