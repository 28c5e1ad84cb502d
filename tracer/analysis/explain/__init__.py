"""How one element of a value came to be: the chain behind `why`."""
