"""The training state: its fields, the rule that updates it, and the arrays that store it."""
