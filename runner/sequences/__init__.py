"""The state of each sequence, and the step that advances several of them."""
