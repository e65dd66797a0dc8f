"""The language model as the loop sees it: hidden states, a head, and attention over shared prefixes."""
