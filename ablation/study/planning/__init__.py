"""Turns a request into a frozen plan, and adds to a finished one. All that can be refused is refused here."""
