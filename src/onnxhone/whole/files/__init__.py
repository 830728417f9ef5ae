"""Reading and writing the folder of a whole model."""
