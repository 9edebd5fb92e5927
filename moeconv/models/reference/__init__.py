"""A slow and obvious MoE in float32, which shares no arithmetic with the code that it judges."""
