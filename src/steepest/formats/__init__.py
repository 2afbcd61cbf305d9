"""How state is stored: its entries, quantization, rounding and the average."""
