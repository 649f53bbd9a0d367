"""What a model's files say, read with no weights loaded. `inspect`, `check` and `export` all start here."""
