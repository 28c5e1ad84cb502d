"""What all watchers share: whether to record, the links to autograd, training steps, the budget."""
