"""What quantized data means: its named tables, and the schemes that choose them."""
