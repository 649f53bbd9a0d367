"""What a model computes, in terms that can be both run and recorded. It knows no file."""
