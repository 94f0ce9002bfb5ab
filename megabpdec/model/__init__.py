"""The network, as plain maths: it knows nothing of objectives or ranks."""
