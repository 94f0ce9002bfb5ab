"""A sharded model with its optimizer: gradient reduction, ZeRO, mixed precision and memory."""
