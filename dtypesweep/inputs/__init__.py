"""Text, and the tokenizers that turn it into token ids."""
