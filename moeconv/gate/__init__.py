"""The checks that quantized weights pass before they are written."""
