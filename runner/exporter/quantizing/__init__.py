"""From float weights to 4 or 8 bits: how many bits each matrix gets, how it is prepared, and how it is rounded."""
