"""Pretrain BERT-like encoders with BPDec. The public interface is the `megabpdec` command."""

__version__ = "0.1.0"
