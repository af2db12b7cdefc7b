"""Master weights and tokens: presets, checkpoint readers and text."""
