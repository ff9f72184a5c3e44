"""Update rules: from gradients to new weights."""
