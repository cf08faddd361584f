"""The network, its sharded softmax and its optimisers."""
