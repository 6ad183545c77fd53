"""Types, descriptors and dispatch. Nothing here imports the rest of the package."""
