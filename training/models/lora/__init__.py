"""LoRA: what it goes on, its layers, a base in four bits, and the folder of an adapter."""
