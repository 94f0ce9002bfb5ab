"""The network as plain maths. It knows nothing about objectives or ranks. Start reading at model.py."""
