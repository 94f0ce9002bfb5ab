"""From users' text files to tokenizers and token datasets."""
