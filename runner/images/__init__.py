"""From a picture's file to the tiles that a model reads. Nothing here is imported until there is a picture."""
