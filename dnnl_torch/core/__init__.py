"""What every other folder builds on: types, specs, errors, chains and the choice of an implementation."""
