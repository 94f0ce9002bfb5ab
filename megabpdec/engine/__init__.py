"""A sharded model with its optimizer: ZeRO, mixed precision and memory."""
