"""D3 on single rows, from what their training pass shows. None of these names is public."""
