"""What a model is: its architecture, its tensors and their master weights."""
