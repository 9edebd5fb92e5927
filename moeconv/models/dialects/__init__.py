"""The tensor names and configs under which tools store quantized weights."""
